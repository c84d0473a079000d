"""The directions along which a concept moves the input of a classifier's last linear layer, and their erasure.

A shortcut is confounded with the class, so the covariance of features and concept holds true signal too. Every
direction here comes from a comparison within one class or within one image instead.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from xai_cli.concepts.base import Concepts
from xai_cli.concepts.pixel_edits import PixelEdit, iter_pixel_edits
from xai_cli.concepts.problem import ConceptProblem
from xai_cli.concepts.removal_evaluation import choose_presence_threshold
from xai_cli.concepts.sampling import resize_maps, subsample_indices

_MAX_IMAGES = 600
_MAX_REPLAYED_IMAGES = 32
_MAX_GROUP_SIZE = 64
_GROUP_FRACTION = 1 / 3
_EDITED_IMAGE_FACTOR = 4
_MIN_REPRODUCED_FRACTION = 0.25  # of the gap in mass between images with and without the concept
_MIN_FRACTION_OF_BEST = 0.5
_RANK_TOLERANCE = 1e-3
_MIN_RELATIVE_CHANGE = 0.1


class ConceptChanges(NamedTuple):
    """Mean changes of F features when one concept is added or taken away.

    Attributes:
        exact: (D, F), which are erased whole.
        noisy: (E, F). Only their large components are erased, because a small one may lie along true signal.
    """

    exact: Tensor
    noisy: Tensor


@dataclass(frozen=True)
class Eraser:
    """The affine map z ↦ mean + (z − mean) P, which makes features (N, F) constant along some directions.

    Attributes:
        mean: (F,).
        directions: (D, F), and
        duals: (D, F), such that P = I − dualsᵀ directions.
    """

    mean: Tensor
    directions: Tensor
    duals: Tensor

    @classmethod
    def fit(cls, features: Tensor, changes: Sequence[ConceptChanges]) -> Self:
        """Erase the `changes` of each concept. The projection is orthogonal after standardisation."""
        deviation = features.std(0)
        scale = 1 / (deviation + deviation.mean() + 1e-12)
        basis = _find_basis(functional.normalize(torch.cat([part.exact for part in changes]) * scale), _RANK_TOLERANCE)
        largest_norms = [(torch.cat(part) * scale).norm(dim=1).max().clamp_min(1e-30) for part in changes]
        vectors = torch.cat([part.noisy * scale / norm for part, norm in zip(changes, largest_norms, strict=True)])
        basis = torch.cat([basis, _find_basis(vectors - vectors @ basis.T @ basis, _MIN_RELATIVE_CHANGE)])
        return cls(features.mean(0), basis / scale, basis * scale)

    def transform(self, features: Tensor) -> Tensor:
        return features - (features - self.mean) @ self.duals.T @ self.directions

    def fold_into_linear(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """Return the parameters of one layer that erases, and then applies `weight` (L, F) and `bias` (L,)."""
        removed = weight @ self.directions.T @ self.duals
        return weight - removed, bias + removed @ self.mean


def _find_basis(vectors: Tensor, min_singular_value: float) -> Tensor:
    _, singular_values, basis = torch.linalg.svd(vectors, full_matrices=False)
    return basis[singular_values > min_singular_value]


def estimate_directions(
    concepts: Concepts, concept_index: int, problem: ConceptProblem, feature_name: str
) -> ConceptChanges:
    """Return the mean changes of a feature when the concept is added or taken away, on the CPU.

    A pixel edit that reproduces the concept gives the change without any confounding, so nothing else is then used.

    Args:
        concepts: The fitted concepts.
        concept_index: The concept, from 0.
        problem: Its training images are read. With `pixel_image_count=0`, only cached features are.
        feature_name: "output", or "input:LINEAR" for the backbone's last linear layer.
    """
    indices = subsample_indices(problem.training_indices, _MAX_IMAGES)
    masses, order = concepts.compute_masses(indices)[:, concept_index].sort(stable=True)
    indices = indices[order.numpy()]
    image_count = problem.pixel_image_count
    if changes := list(_iter_pixel_changes(concepts, concept_index, indices, masses, feature_name, image_count)):
        return ConceptChanges(*torch.stack(changes).tensor_split([1]))
    local_direction = _estimate_local_slope(concepts, concept_index, indices)
    replayed = subsample_indices(indices[-max(1, round(len(indices) * _GROUP_FRACTION)) :], _MAX_REPLAYED_IMAGES)
    part, local = _measure_layer_edits(concepts, concept_index, replayed, local_direction, feature_name != "output")
    features = concepts.model.extractor.load_features(feature_name, indices)
    slope = _estimate_within_class_slope(features, masses, problem.labels[indices])
    return ConceptChanges(part[None].cpu(), torch.stack([slope, local]).cpu())


def _estimate_within_class_slope(features: Tensor, masses: Tensor, labels: np.ndarray) -> Tensor:
    """Return the change (F,) of `features` (N, F) per deviation of the part of `masses` that `labels` do not fit."""
    design = torch.from_numpy(np.column_stack([np.ones(len(labels)), labels == 1, np.isnan(labels)]))
    residual = masses.double() - design @ torch.linalg.lstsq(design, masses.double(), driver="gelsd").solution
    if residual.norm() <= _RANK_TOLERANCE * masses.norm():
        return torch.zeros_like(features[0])
    return (residual / residual.std()).to(features) @ features / len(features)


def _estimate_local_slope(concepts: Concepts, concept_index: int, indices: np.ndarray) -> Tensor:
    """Return the slope (C,) of activations on the concept's map, with a fixed effect for each image and position."""
    size = concepts.model.layout.spatial_shape
    full_maps = (concepts.compute_maps(batch)[:, concept_index, None] for batch in concepts.iter_batches(indices))
    maps = torch.cat([resize_maps(batch, size)[:, 0] for batch in full_maps])
    maps = maps - maps.mean((1, 2), keepdim=True)
    maps = maps - maps.mean(0)
    batches = list(concepts.model.iter_batches(indices))
    parts = zip(
        maps.split([len(batch) for batch in batches]), map(concepts.model.load_activations, batches), strict=True
    )
    covariance = torch.stack([torch.tensordot(part, activations, 3) for part, activations in parts]).sum(0)
    return covariance / maps.square().sum().clamp_min(1e-30)


def _measure_layer_edits(
    concepts: Concepts, concept_index: int, indices: np.ndarray, local_direction: Tensor, to_final_linear: bool
) -> Tensor:
    """Return (2, F): the mean change from subtracting the concept's part, and its map × `local_direction`."""
    changes = []
    subset = torch.eye(len(concepts))[concept_index, None]
    for index, activations, maps in concepts.iter_images(indices):
        part = concepts.extract_parts(activations, maps, subset.to(maps))[0]
        weights = resize_maps(maps[None, None, concept_index], activations.shape[:2])[0, 0]
        edited = torch.stack([activations, activations - part, activations - weights[..., None] * local_direction])
        features = concepts.model.replay_backbone(edited, np.full(3, index), to_final_linear=to_final_linear)
        changes.append(features[0] - features[1:])
    return torch.stack(changes).mean(0)


def _iter_pixel_changes(
    concepts: Concepts, concept_index: int, indices: np.ndarray, masses: Tensor, feature_name: str, image_count: int
) -> Iterator[Tensor]:
    """Yield the feature's mean change under each pixel edit that reproduces the concept, best first, and its inverse.

    `masses` belong to `indices`, and ascend. Edits are screened on half of `image_count` images.
    """
    levels = masses.sqrt()  # masses are skewed, so their own threshold would cut through the images with the concept
    has_concept = levels.numpy() > choose_presence_threshold(levels.numpy())
    if not image_count or not has_concept.any():
        return
    sides = [subsample_indices(np.flatnonzero(side), _MAX_GROUP_SIZE) for side in (~has_concept, has_concept)]
    gap = levels[sides[1]].mean() - levels[sides[0]].mean()
    indices = indices[np.concatenate(sides)]
    levels = levels[np.concatenate(sides)]
    extractor = concepts.model.extractor
    images = extractor.load_images(indices)
    maps = [concepts.compute_aligned_maps(batch)[:, concept_index] for batch in concepts.iter_batches(indices)]

    def measure_reproduction(edit: PixelEdit) -> float:
        rows = subsample_indices(edit.recipients, math.ceil(image_count / 2))
        edited_masses = concepts.bind_images(edit.apply(images[rows])).compute_masses(np.arange(len(rows)))
        return float(edit.sign * (edited_masses[:, concept_index].sqrt() - levels[rows]).mean() / gap)

    fractions = {edit: measure_reproduction(edit) for edit in iter_pixel_edits(images, torch.cat(maps), len(sides[0]))}
    # One edit may be a part of another: a tint makes a black background a fixed pattern too.
    threshold = max(_MIN_REPRODUCED_FRACTION, _MIN_FRACTION_OF_BEST * max(fractions.values()))
    edits = sorted((edit for edit in fractions if fractions[edit] >= threshold), key=lambda edit: -fractions[edit])
    for edit in filter(None, [*(edit, edit.inverse) for edit in edits]):
        # The change differs between images, and an error in its mean leaves the shortcut usable.
        rows = subsample_indices(edit.recipients, _EDITED_IMAGE_FACTOR * image_count)
        batches = edit.apply(images[rows]).split(extractor.batch_size)
        edited = torch.cat([extractor.compute_features(batch, [feature_name])[feature_name] for batch in batches])
        yield (edited - extractor.load_features(feature_name, indices[rows])).mean(0).cpu()
