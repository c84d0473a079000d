"""NMFx (Sizikova et al. 2022): minimise ‖X − AS‖² + λ‖Y − BS‖² over one layer's activations."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from xai_cli.concepts import solver
from xai_cli.concepts.base import Concepts
from xai_cli.concepts.problem import ConceptProblem
from xai_cli.concepts.sampling import subsample_indices
from xai_cli.concepts.split_model import SplitModel
from xai_cli.concepts.steering import Steering
from xai_cli.errors import InputError
from xai_cli.tensors import split_indices

type ActivationLoader = Callable[[np.ndarray], Tensor]  # image indices to (N, *spatial_shape, channels)

_MAX_SAMPLED_IMAGES = 600
_MAX_ADJUSTMENT_IMAGES = 200
# Without it, a marker's evidence goes to the concept of the whole class, and the marker's own seems harmless.
_STEERED_SPARSITY = 0.2
_REGISTER_IMAGE_COUNT = 32
_REGISTER_NORM_RATIO = 6  # to the upper quartile of the cells' mean norms


@dataclass(frozen=True)
class NmfxEstimator:
    """K topics of C channels.

    Attributes:
        directions: (K, C) of unit norm, in order of mass.
        signed: Whether the activations had negative values, so that the topics may too (semi-NMF).
        registers: Boolean (*spatial_shape): the cells that are left out. See `find_registers`.
        evidence_directions: (K, 2E): the topics' evidence columns, if the fit was steered.
    """

    directions: Tensor
    signed: Tensor
    registers: Tensor
    evidence_directions: Tensor | None = None

    @classmethod
    def fit(
        cls,
        load_activations: ActivationLoader,
        indices: np.ndarray,
        k: int,
        registers: Tensor,
        targets: Mapping[int, Tensor] | None = None,
        rho: float = 1.6,
        seed: int = 0,
        sparsity: float = 0.0,
    ) -> Self:
        """Fit `k` topics on the images at `indices`.

        Args:
            targets: Y by image index, broadcastable to (*spatial_shape, G). A column that is NaN is unknown for that
                image, and drops out of its loss, as does an image that has no entry.
            rho: λ = rho ‖X‖² / ‖Y‖².
            sparsity: The penalty for sharing a location among topics. See `solver.fit_blocks`.
        """
        matrix = _Matrix(load_activations, indices, registers, targets or {})
        generator = torch.Generator().manual_seed(seed)
        sample = matrix.sample_blocks(k, rho, generator)
        signed = any(bool(block.values.amin() < 0) for block in sample)
        topics = solver.fit_blocks(
            matrix.iter_blocks, sample, k, matrix.channel_count, signed, generator, sparsity
        ).topics
        if targets:  # the fit's weights echo the labels, so the topics are ordered by label-free mass
            masses = sum(solver.project(block.values[:, : topics.shape[1]], topics).sum(0) for block in sample)
            topics = topics[torch.as_tensor(masses).argsort(descending=True, stable=True)]
        return cls(topics, torch.tensor(signed), registers)

    def transform(self, activations: Tensor, topics: Tensor | None = None) -> Tensor:
        """Project (N, *spatial_shape, C) on `topics` (default: `directions`), giving (N, K, *spatial_shape)."""
        locations = _mask_cells(activations, self.registers).flatten(0, -2)
        weights = solver.project(locations, self.directions if topics is None else topics)
        return weights.unflatten(0, activations.shape[:-1]).movedim(-1, 1)


def find_registers(load_activations: ActivationLoader, indices: np.ndarray) -> Tensor:
    """Return a mask of the fixed cells whose norm is so large, in every image, that they would take every topic."""
    batches = split_indices(subsample_indices(indices, _REGISTER_IMAGE_COUNT), 4)
    norms = torch.cat([load_activations(batch).norm(dim=-1) for batch in batches]).mean(0)
    return (norms > _REGISTER_NORM_RATIO * norms.quantile(0.75)) & (norms.median() > 0)


def _damp_norms(columns: Tensor) -> Tensor:
    """Take the square root of each location's norm, so that a few extreme images do not get topics of their own."""
    return columns * columns.norm(dim=-1, keepdim=True).clamp_min(1e-30).rsqrt()


def _mask_cells(activations: Tensor, cells: Tensor) -> Tensor:
    return activations * ~cells[..., None] if cells.any() else activations


class _Matrix:
    """X with a row for each location, and √λ Y beside it. Images are grouped by which columns of Y they have."""

    def __init__(
        self, load_activations: ActivationLoader, indices: np.ndarray, registers: Tensor, targets: Mapping[int, Tensor]
    ) -> None:
        self.load_activations = load_activations
        self.registers = registers
        self.targets = targets
        self.image_count = len(indices)
        self.channel_count = load_activations(indices[:1]).shape[-1]
        self.target_weight = 1.0  # √λ, which `sample_blocks` sets
        patterns: dict[tuple[bool, ...], list[int]] = {}
        for index in indices.tolist():
            is_known = targets[index].flatten(0, -2)[0].isfinite().tolist() if index in targets else []
            patterns.setdefault(tuple(is_known), []).append(index)
        self.patterns = {pattern: np.array(patterns[pattern]) for pattern in sorted(patterns, reverse=True)}

    def iter_blocks(self, patterns: Mapping[tuple[bool, ...], np.ndarray] | None = None) -> Iterator[solver.Block]:
        batch_size = solver.BLOCK_ELEMENT_COUNT // (self.registers.numel() * self.channel_count)
        for pattern, indices in (patterns or self.patterns).items():
            for batch in split_indices(indices, batch_size):
                x = self.load_activations(batch)
                if pattern:
                    y = torch.stack([self.targets[index].expand(*self.registers.shape, -1) for index in batch])
                    x = torch.cat([x, self.target_weight * y.nan_to_num().to(x)], -1)
                yield solver.Block(_mask_cells(x, self.registers).flatten(0, -2), x.new_tensor(pattern))

    def sample_blocks(self, k: int, rho: float, generator: torch.Generator) -> list[solver.Block]:
        """Return a block of random locations for each pattern, and set `target_weight` from their ‖X‖²."""
        sample = []
        x_energy = 0.0
        for pattern, indices in self.patterns.items():
            images = subsample_indices(indices, _MAX_SAMPLED_IMAGES)
            location_count = max(solver.get_sample_size(k) * len(indices) / self.image_count, 10 * k)
            fraction = location_count / (len(images) * self.registers.numel())
            parts = []
            for values, _ in self.iter_blocks({pattern: images}):
                parts.append(
                    values[torch.randperm(len(values), generator=generator)[: math.ceil(fraction * len(values))]]
                )
            sample.append(solver.Block(torch.cat(parts), parts[0].new_tensor(pattern)))
            x_energy += len(indices) * float(sample[-1].values[:, : self.channel_count].square().sum(1).mean())
        y_energy = sum(float(y.square().nansum(-1).mean()) for y in self.targets.values())
        self.target_weight = math.sqrt(rho * x_energy / max(y_energy, 1e-30))
        for block in sample:
            block.values[:, self.channel_count :] *= self.target_weight
        return sample


class Nmfx(Concepts):
    """NMFx topics of `model.layer`. A concept's part of the activations is its map × its topic."""

    estimator_type = NmfxEstimator
    estimator: NmfxEstimator

    @staticmethod
    def list_features(model: SplitModel) -> list[str]:
        return [f"map:{model.layer}"]

    @staticmethod
    def get_max_count(model: SplitModel, image_count: int) -> int:
        """Return the rank that the activations of `image_count` images can have."""
        return min(model.shape[-1], model.shape[:-1].numel() * image_count)

    @classmethod
    def fit(
        cls, model: SplitModel, problem: ConceptProblem, indices: np.ndarray, k: int, steering: Steering | None = None
    ) -> Self:
        if k > cls.get_max_count(model, len(indices)):
            raise InputError(f"{k} concepts are more than layer {model.layer} can hold. Ask for fewer.")
        registers = find_registers(model.load_activations, indices)
        if steering is None:
            targets = _build_targets(model, problem, indices)
            return cls(
                model,
                NmfxEstimator.fit(model.load_activations, indices, k, registers, targets, problem.rho, problem.seed),
            )
        load_columns = partial(steering.load_columns, model)
        estimator = NmfxEstimator.fit(
            lambda batch: _damp_norms(load_columns(batch)),
            indices,
            k,
            registers,
            seed=problem.seed,
            sparsity=_STEERED_SPARSITY,
        )
        # Undo the channel weights, so that map × direction is in the layer's units.
        channel_count = model.shape[-1]
        directions = estimator.directions[:, :channel_count] / steering.channel_weights
        evidence_directions = estimator.directions[:, channel_count:]
        batches = list(model.iter_batches(subsample_indices(indices, _MAX_ADJUSTMENT_IMAGES)))
        weights = torch.cat([estimator.transform(load_columns(batch)).movedim(1, -1) for batch in batches]).flatten(
            0, -2
        )
        logits = torch.cat([model.load_activations(batch) @ steering.mean_gradients for batch in batches]).flatten(
            0, -2
        )
        effects = torch.linalg.lstsq(weights.cpu().double(), logits.cpu().double(), driver="gelsd").solution.to(weights)
        directions = steering.calibrate_directions(directions, effects, bool(estimator.signed))
        norms = directions.norm(dim=1, keepdim=True).clamp_min(1e-12)
        order = (weights.sum(0) * norms[:, 0]).argsort(descending=True, stable=True)
        directions, evidence_directions = ((part / norms)[order] for part in (directions, evidence_directions))
        return cls(
            model, replace(estimator, directions=directions, evidence_directions=evidence_directions), steering=steering
        )

    def compute_maps(self, indices: np.ndarray) -> Tensor:
        if self.steering is None or self.estimator.evidence_directions is None:
            return self.estimator.transform(self.model.load_activations(indices))
        topics = torch.cat([self.directions * self.steering.channel_weights, self.estimator.evidence_directions], 1)
        return self.estimator.transform(self.steering.load_columns(self.model, indices), topics)

    def compute_maps_without_evidence(self, indices: np.ndarray) -> Tensor:
        """Return `compute_maps` without the evidence columns, which restate the logits."""
        weights = self.steering.channel_weights if self.steering else 1
        return self.estimator.transform(self.model.load_activations(indices) * weights, self.directions * weights)

    def compute_aligned_maps(self, indices: np.ndarray) -> Tensor:
        return self.model.layout.align_maps(self.compute_maps(indices))

    def reconstruct_activations(self, maps: Tensor) -> Tensor:
        """Return (N, *spatial_shape, C) from `maps` (N, K, *spatial_shape)."""
        return maps.movedim(1, -1) @ self.directions

    def extract_parts(self, activations: Tensor, maps: Tensor, subsets: Tensor) -> Tensor:
        return self.reconstruct_activations(subsets.view(*subsets.shape, *[1] * (maps.ndim - 1)) * maps)

    def insert_concepts(
        self, activations: Tensor, maps: Tensor, donor_activations: Tensor, donor_maps: Tensor
    ) -> Tensor:
        return activations + self.extract_parts(activations, donor_maps - maps, torch.eye(len(self)).to(maps))

    def compute_scale(self, indices: np.ndarray) -> Tensor:
        batches = (self.compute_maps(batch).transpose(0, 1).flatten(1).cpu() for batch in self.iter_batches(indices))
        values = torch.cat(list(batches), 1)
        top_percentile = values.topk(max(1, values.shape[1] // 100)).values
        return torch.maximum(top_percentile[:, -1], top_percentile[:, 0] / 4).clamp_min(1e-12)

    def measure_fit(self, indices: np.ndarray) -> dict[str, float]:
        energies = []
        for batch in self.iter_batches(indices):
            x = _mask_cells(self.model.load_activations(batch), self.estimator.registers)
            residual = x - self.reconstruct_activations(self.compute_maps(batch))
            energies.append(torch.stack([residual.norm(dim=-1).square().sum(), x.norm(dim=-1).square().sum()]))
        residual_energy, total_energy = torch.stack(energies).cpu().double().sum(0).tolist()
        return {"reconstruction_error": math.sqrt(residual_energy / max(total_energy, 1e-30))}


def _build_targets(model: SplitModel, problem: ConceptProblem, indices: np.ndarray) -> dict[int, Tensor]:
    """Return Y for each of `indices` that has labels, or a mask, under `problem.supervision`."""
    targets = {}
    for index in indices.tolist():
        if problem.supervision == "labels" and not np.isnan(problem.members[index]).all():
            targets[index] = torch.from_numpy(problem.members[index])[None]
        elif problem.supervision == "masks" and problem.masks and problem.masks.has_mask(index):
            coverage = model.layout.compute_coverage(problem.masks.load_masks(np.array([index])))[0]
            targets[index] = torch.stack([coverage, 1 - coverage], -1)
    if problem.supervision in ("labels", "masks") and not targets:
        raise InputError(
            f"No training image has {problem.supervision} to supervise with. Set concepts.supervision=none."
        )
    return targets
