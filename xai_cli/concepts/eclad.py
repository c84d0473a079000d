"""ECLAD (Posada-Moreno et al. 2022): cluster the pixels by several layers' activations."""

import hashlib
import math
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
lazy from sklearn.cluster import MiniBatchKMeans

from xai_cli.concepts.base import Concepts
from xai_cli.concepts.problem import ConceptProblem
from xai_cli.concepts.sampling import subsample_indices
from xai_cli.concepts.split_model import SplitModel
from xai_cli.concepts.steering import Steering
from xai_cli.tensors import find_layer
from xai_cli.tracing.outputs import make_logit_function

_DESCRIPTOR_COUNT = 8000
_MAX_SAMPLED_IMAGES = 500
_SCORED_PIXEL_COUNT = 1024


def sample_descriptors(grids: Sequence[Tensor], pixels: Tensor, image_size: Sequence[int]) -> Tensor:
    """Return d(p), (pixels, channels): each of `grids` (height, width, channels) resized, at row-major `pixels`."""
    descriptors = []
    pixels = pixels.to(grids[0].device, non_blocking=True)
    coordinates = (pixels // image_size[1], pixels % image_size[1])
    for grid in grids:
        axes = []
        for coordinate, pixel_count, cell_count in zip(coordinates, image_size, grid.shape, strict=False):
            position = ((coordinate + 0.5) * cell_count / pixel_count - 0.5).clamp(0, cell_count - 1)
            axes.append((position.long(), position.ceil().long(), position.frac()[:, None]))
        (top, bottom, row_fraction), (left, right, column_fraction) = axes
        upper, lower = (torch.lerp(grid[row, left], grid[row, right], column_fraction) for row in (top, bottom))
        descriptors.append(torch.lerp(upper, lower, row_fraction))
    return torch.cat(descriptors, 1)


@dataclass(frozen=True)
class EcladEstimator:
    """K centroids `directions` (K, channels of all layers), in order of cluster size."""

    directions: Tensor

    @classmethod
    def fit(cls, descriptors: Tensor, k: int, seed: int = 0) -> Self:
        """Cluster `descriptors` (pixels, channels)."""
        with warnings.catch_warnings(action="ignore"):  # blank images have fewer distinct descriptors than clusters
            clusters = MiniBatchKMeans(k, n_init=1, random_state=seed).fit(descriptors.cpu().numpy())
        order = np.argsort(-np.bincount(clusters.labels_, minlength=k), kind="stable")
        return cls(torch.from_numpy(clusters.cluster_centers_[order]).to(descriptors.device))

    def transform(self, grids: Sequence[Tensor], image_size: Sequence[int]) -> Tensor:
        """Return each pixel's nearest centroid, (N, *image_size), from each layer's (N, height, width, channels)."""
        # Resizing is linear, so K projections are resized instead of every channel.
        centroids = self.directions.split([grid.shape[-1] for grid in grids], 1)
        scores = [grid @ part.T for grid, part in zip(grids, centroids, strict=True)]
        scores[-1] -= self.directions.square().sum(1) / 2
        assignments = []
        for image_scores in zip(*scores, strict=True):  # one image at a time stays in the CPU's cache
            layers = (
                functional.interpolate(layer[None].permute(0, 3, 1, 2), tuple(image_size), mode="bilinear")
                for layer in image_scores
            )
            total = next(layers)
            for layer in layers:
                total += layer
            assignments.append(total[0].permute(1, 2, 0).max(2).indices)
        return torch.stack(assignments)


class Eclad(Concepts):
    """ECLAD clusters of `model.layers`. A concept's map is the mask of its pixels."""

    estimator_type = EcladEstimator
    default_count = 10
    estimator: EcladEstimator

    @staticmethod
    def list_features(model: SplitModel) -> list[str]:
        return [f"map:{layer}" for layer in model.layers]

    @classmethod
    def fit(
        cls, model: SplitModel, problem: ConceptProblem, indices: np.ndarray, k: int, steering: Steering | None = None
    ) -> Self:
        extractor = model.extractor
        indices = subsample_indices(indices, _MAX_SAMPLED_IMAGES)
        generator = torch.Generator().manual_seed(problem.seed)
        pixel_count = math.ceil(_DESCRIPTOR_COUNT / len(indices))
        descriptors = []
        for index in indices:
            pixels = torch.randint(extractor.image_size.numel(), (pixel_count,), generator=generator)
            grids = [extractor.load_features(name, index[None])[0] for name in cls.list_features(model)]
            descriptors.append(sample_descriptors(grids, pixels, extractor.image_size))
        return cls(model, EcladEstimator.fit(torch.cat(descriptors), k, problem.seed))

    def assign_pixels(self, indices: np.ndarray) -> Tensor:
        """Return each pixel's concept index, (N, height, width)."""
        extractor = self.model.extractor
        grids = [extractor.load_features(name, indices) for name in self.list_features(self.model)]
        return self.estimator.transform(grids, extractor.image_size)

    def compute_maps(self, indices: np.ndarray) -> Tensor:
        assignments = self.assign_pixels(indices)[:, None]
        maps = torch.zeros(len(indices), len(self), *assignments.shape[2:], device=assignments.device)
        return maps.scatter_(1, assignments, 1)

    def compute_masses(self, indices: np.ndarray) -> Tensor:
        images = (image for batch in self.iter_batches(indices) for image in self.assign_pixels(batch).cpu())
        counts = torch.stack([image.flatten().bincount(minlength=len(self)) for image in images])
        return counts / self.model.extractor.image_size.numel()

    def compute_class_scores(self, indices: np.ndarray, members: Tensor, classes: list[int]) -> dict[str, Tensor]:
        """CS: the mean of gradient · descriptor on a concept's pixels in a class's images, less that in the others."""
        extractor = self.model.extractor
        generator = torch.Generator().manual_seed(0)
        pixels = torch.randint(extractor.image_size.numel(), (_SCORED_PIXEL_COUNT,), generator=generator)
        head_digest = hashlib.sha256(self.model.compute_logits(indices[:1]).cpu().numpy().tobytes()).hexdigest()
        cache_name = f"sensitivity {self.model.layers} {classes} {head_digest}"
        compute = partial(self._compute_sensitivity, pixels, classes)
        image_sums = []
        image_counts = []
        with extractor.show_progress("Scoring ECLAD's concepts", len(indices)) as advance:
            for index in indices:
                one_hot = functional.one_hot(self.assign_pixels(index[None]).flatten()[pixels], len(self)).float()
                image_sums.append(one_hot.T @ extractor.load_or_compute(cache_name, index, compute))
                image_counts.append(one_hot.sum(0)[:, None])
                advance(1)
        sums = torch.stack(image_sums).cpu()
        counts = torch.stack(image_counts).cpu()
        inside, outside = (
            (sums * mask[:, None]).sum(0) / (counts * mask[:, None]).sum(0).clamp_min(1) for mask in (members, ~members)
        )
        contrast = inside - outside
        importance = contrast.amax(1, keepdim=True)
        importance = importance / importance.abs().max().clamp_min(1e-30)
        return {"eclad_cs": contrast, "eclad_importance": importance.expand_as(contrast)}

    def _compute_sensitivity(self, pixels: Tensor, classes: list[int], index: int) -> Tensor:
        """Return s_k(p), (pixels, classes). It does not depend on the centroids, so a new K finds it in the cache."""
        extractor = self.model.extractor
        info = extractor.feature_info
        outputs: dict[str, Tensor] = {}

        def capture_output(layer: str, _module: object, _inputs: object, output: Tensor) -> Tensor:
            outputs[layer] = output if output.requires_grad else output.detach().requires_grad_()
            return outputs[layer].clone()  # an in-place ReLU may follow

        def describe_pixels(tensors: Sequence[Tensor]) -> Tensor:
            grids = [info.get_layout(layer).to_grid(tensor)[0] for layer, tensor in zip(outputs, tensors, strict=True)]
            return sample_descriptors(grids, pixels, extractor.image_size)

        forward = make_logit_function(info.backbone, info.graph)
        with ExitStack() as stack, torch.enable_grad():
            for layer in self.model.layers:
                stack.enter_context(
                    find_layer(info.backbone, layer).register_forward_hook(partial(capture_output, layer))
                )
            logits = self.model.apply_head(forward(extractor.load_images(np.array([index]))))[0]
            activations = list(outputs.values())
            gradients = [
                torch.autograd.grad(logits[label], activations, retain_graph=True, materialize_grads=True)
                for label in classes
            ]
        descriptors = describe_pixels(activations)
        return torch.stack([(descriptors * describe_pixels(gradient)).sum(1) for gradient in gradients], 1)
