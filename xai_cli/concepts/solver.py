"""The factorisation solver: HALS (Cichocki and Phan 2009), over blocks of locations.

X (locations, channels) ≈ weights @ topics. Supervision adds columns to X, semi-NMF leaves the topics unclamped, and
projection leaves them unchanged. Internally weights are (k, locations), so that one update serves both factors.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from xai_cli.backend import multiply_transposed, use_full_precision
from xai_cli.errors import InputError
from xai_cli.tensors import Array, to_tensor

BLOCK_ELEMENT_COUNT = 2**22
_MIN_SAMPLE_SIZE = 6000
_SAMPLE_SIZE_PER_TOPIC = 400
_PROJECTION_TOLERANCE = 1e-4
_MAX_PROJECTION_ITERATIONS = 100


class Block(NamedTuple):
    """Some rows of X.

    Attributes:
        values: (locations, channels + G), with 0 where a target is unknown; or (locations, channels) without targets.
        is_known: (G,) of 1 or 0 for each target column; empty without targets.
    """

    values: Tensor
    is_known: Tensor


type BlockSource = Callable[[], Iterable[Block]]


@dataclass(frozen=True)
class Factorization:
    """X ≈ weights @ topics.

    Attributes:
        weights: (locations, k), non-negative.
        topics: (k, channels), of unit norm, in order of mass.
        error: ‖X − weights @ topics‖ / ‖X‖.
        signed: Whether X has negative values, so that the topics may too.
    """

    weights: Tensor
    topics: Tensor
    error: float
    signed: bool


@torch.no_grad()
@use_full_precision()
def factorize(activations: Array, k: int, *, seed: int = 0) -> Factorization:
    """Compute an NMF, or a semi-NMF if some activations are negative.

    Args:
        activations: (locations, channels).
        k: The number of topics.
        seed: The seed of the sample of locations that the topics start from.

    Example:
        >>> result = factorize(torch.rand(500, 16), k=3)
        >>> (result.weights @ result.topics).shape
        torch.Size([500, 16])
    """
    x = to_tensor(activations, "activations")
    if x.ndim != 2 or not 1 <= k <= min(x.shape):
        raise InputError(
            f"activations must be (locations, channels), and k from 1 to the smaller; got {tuple(x.shape)} and {k}."
        )
    x = x if x.dtype == torch.float64 else x.float()
    generator = torch.Generator().manual_seed(seed)
    sample_indices = torch.randperm(len(x), generator=generator)[: get_sample_size(k)].sort().values
    block_size = max(1, BLOCK_ELEMENT_COUNT // x.shape[1]) * (1 if x.is_cpu else 64)
    blocks = [Block(values, x.new_empty(0)) for values in x.split(block_size)]
    sample = [Block(x[sample_indices.to(x.device)], x.new_empty(0))]
    return fit_blocks(lambda: blocks, sample, k, x.shape[1], bool(x.amin() < 0), generator)


def get_sample_size(k: int) -> int:
    """Return the number of locations on which `k` topics converge before the passes over all locations."""
    return max(_MIN_SAMPLE_SIZE, _SAMPLE_SIZE_PER_TOPIC * k)


def fit_blocks(
    iter_blocks: BlockSource,
    sample: list[Block],
    k: int,
    channel_count: int,
    signed: bool,
    generator: torch.Generator,
    sparsity: float = 0.0,
) -> Factorization:
    """Converge on `sample`, and then on all blocks. Columns past `channel_count` are targets, and are not returned.

    `sparsity` is the factor of a penalty at each location, (Σ_k weight_k ‖topic_k‖)² (Kim and Park 2007). The returned
    error includes it.
    """
    width = max(block.values.shape[1] for block in sample)
    widest = [block.values for block in sample if block.values.shape[1] == width]
    initial_topics = _initialize_nndsvd(torch.cat(widest) if widest[1:] else widest[0], k, signed, generator)
    sample_solver = _Solver(lambda: sample, initial_topics, channel_count, signed, sparsity)
    sample_solver.run_passes(tolerance=5e-6, max_iter=400, n_iter_no_change=2)
    solver = _Solver(iter_blocks, sample_solver.topics, channel_count, signed, sparsity)
    error = solver.run_passes(tolerance=1.5e-4, max_iter=40)
    topics = solver.topics[:, :channel_count]
    norms = topics.norm(dim=1, keepdim=True)
    weights = torch.cat(solver.weights, 1).mul_(norms)
    order = weights.sum(1).argsort(descending=True, stable=True)
    return Factorization(weights[order].T, (topics / norms.clamp_min(1e-30))[order], error, signed)


def project(x: Tensor, topics: Tensor) -> Tensor:
    """Solve non-negative least squares for `x` (locations, channels) against fixed `topics`, giving (locations, k)."""
    gram = topics @ topics.T
    product = multiply_transposed(topics, x)
    weights = _initialize_weights(gram, product)
    for _ in range(_MAX_PROJECTION_ITERATIONS):
        previous = weights.clone()
        _update_factor(weights, gram, product, sweep_count=4)
        if previous.sub_(weights).abs_().amax() <= _PROJECTION_TOLERANCE * weights.amax():
            break
    return weights.T


def _initialize_weights(gram: Tensor, product: Tensor) -> Tensor:
    """Return the unconstrained least-squares weights, clamped at 0."""
    norms = gram.diagonal().sqrt().clamp_min(1e-15).cpu().double()
    scales = norms[:, None] * norms  # topics of very different norms would fall under the rank tolerance
    inverse = torch.linalg.pinv(gram.cpu().double() / scales, rtol=1e-6, hermitian=True) / scales
    return (inverse.to(product) @ product).clamp_min_(0)


def _update_factor(factor: Tensor, gram: Tensor, product: Tensor, sweep_count: int, signed: bool = False) -> None:
    """S_k ← max(0, S_k + (P_k − G_k S) / G_kk), for each row of `factor` in turn, in place."""
    diagonal = gram.diagonal()[:, None]
    scale = torch.where(diagonal > 0, 1 / diagonal, 0)
    rows = list(zip(factor, product * scale, (gram * -scale).fill_diagonal_(0), strict=True))
    columns = factor.T
    lower_bound = -torch.inf if signed else 0
    for _ in range(sweep_count):
        for row, scaled_product, coefficients in rows:
            torch.clamp_min(torch.addmv(scaled_product, columns, coefficients), lower_bound, out=row)


def _initialize_nndsvd(x: Tensor, k: int, signed: bool, generator: torch.Generator) -> Tensor:
    """Boutsidis and Gallopoulos 2008: the larger non-negative part of each singular pair."""
    basis = torch.randn(x.shape[1], min(k + 10, x.shape[1]), generator=generator).to(x)
    for _ in range(4):
        basis = torch.linalg.qr(multiply_transposed(multiply_transposed(basis.T, x), x.T).T.cpu()).Q.to(x)
    reduced = x @ basis
    right = (basis @ torch.linalg.eigh((reduced.T @ reduced).cpu()).eigenvectors.to(x).flip(1)[:, :k]).T
    left = right @ x.T
    positive_size, negative_size = (
        (sign * left).relu().norm(dim=1) * (1 if signed else (sign * right).relu().norm(dim=1)) for sign in (1, -1)
    )
    right = right * torch.where(positive_size >= negative_size, 1, -1)[:, None]
    return (right if signed else right.relu()).contiguous()


class _Solver:
    """Alternating updates of `topics` (k, channels + G) and of each block's `weights` (k, locations)."""

    def __init__(
        self, iter_blocks: BlockSource, topics: Tensor, channel_count: int, signed: bool, sparsity: float = 0.0
    ) -> None:
        self.iter_blocks = iter_blocks
        self.topics = topics
        self.channel_count = channel_count
        self.signed = signed
        self.sparsity = sparsity
        self.weights: list[Tensor] = []
        self.energy = 0.0  # ‖X‖²

    def run_passes(self, tolerance: float, max_iter: int, n_iter_no_change: int = 1) -> float:
        """Alternate, extrapolating along the topics' last step (Ang and Gillis 2019). Return the relative error.

        Convergence is judged by the topics' update within a pass, which saves the pass that would only confirm it.
        """
        extrapolated = self.topics
        momentum = 0.5
        previous_error = torch.inf
        no_change_count = 0
        for _ in range(max_iter):
            previous_topics = self.topics
            error_before_update, error = self._run_pass(extrapolated)
            has_converged = previous_error < torch.inf and error_before_update - error <= tolerance * error + 1e-7
            no_change_count = no_change_count + 1 if has_converged else 0
            if no_change_count == n_iter_no_change:
                break
            has_improved = error <= previous_error
            momentum = min(momentum * 1.1, 0.95) if has_improved else momentum / 2
            extrapolated = self.topics + momentum * has_improved * (self.topics - previous_topics)
            extrapolated = extrapolated if self.signed else extrapolated.clamp_min(0)
            previous_error = error
        return error

    def _run_pass(self, topics: Tensor) -> list[float]:
        """Read X once: update each block's weights, and then the topics from SX and SSᵀ. Return both errors."""
        topics = self._reset_dead_topics(topics)
        k, width = topics.shape
        norms = topics[:, : self.channel_count].norm(dim=1)
        cross = torch.zeros_like(topics)
        # SSᵀ over all blocks, and then over the blocks in which each target is known.
        grams = topics.new_zeros(1 + width - self.channel_count, k, k)
        energies = []
        for index, block in enumerate(self.iter_blocks()):
            visible = self._select_columns(topics, block)
            gram = (visible @ visible.T).addr_(norms, norms, alpha=self.sparsity)
            product = multiply_transposed(visible, block.values)
            is_first_pass = index == len(self.weights)
            if is_first_pass:
                self.weights.append(_initialize_weights(gram, product))
                energies.append(block.values.norm(dim=1).square().sum())
            weights = self.weights[index]
            _update_factor(weights, gram, product, sweep_count=4 if is_first_pass else 2)
            cross[:, : visible.shape[1]] += multiply_transposed(weights, block.values.T)
            weight_gram = weights @ weights.T
            grams[0] += weight_gram
            if len(block.is_known):
                grams[1:] += block.is_known[:, None, None] * weight_gram
        self.energy += sum(torch.stack(energies).tolist()) if energies else 0
        self.topics = topics.clone()
        # A ridge term that equals the sparsity penalty at the current topics, and bounds it from above elsewhere.
        grams[0].diagonal().add_(grams[0] @ norms / norms.clamp_min(1e-30), alpha=self.sparsity)
        residual_energies = (self.energy - self._update_topics(grams, cross)).clamp_min(0)
        return (residual_energies / (self.energy or 1)).sqrt().tolist()

    def _update_topics(self, grams: Tensor, cross: Tensor) -> Tensor:
        """Update `topics` in place, and return ‖X‖² − ‖X − SᵀA‖² before and after."""
        groups = [(slice(self.channel_count), grams[0], self.signed)]
        if len(grams) > 1 and torch.equal(grams[1:-1], grams[2:]):
            groups.append((slice(self.channel_count, None), grams[1], False))
        else:
            groups += [(slice(i, i + 1), gram, False) for i, gram in enumerate(grams[1:], self.channel_count)]
        explained_energies = torch.zeros(2, dtype=torch.float64)
        for columns, gram, signed in groups:
            previous = self.topics[:, columns].clone()
            _update_factor(self.topics[:, columns], gram, cross[:, columns], sweep_count=3, signed=signed)
            stacked = torch.stack([cross[:, columns], previous, self.topics[:, columns]]).cpu().double()
            product, topics = stacked[0], stacked[1:]
            explained_energies += (topics * (2 * product - gram.cpu().double() @ topics)).sum((1, 2))
        return explained_energies

    def _select_columns(self, topics: Tensor, block: Block) -> Tensor:
        """Return the columns of `topics` that `block` has, with 0 for its unknown targets."""
        if not len(block.is_known):
            return topics[:, : self.channel_count]
        return torch.cat([topics[:, : self.channel_count], topics[:, self.channel_count :] * block.is_known], 1)

    def _reset_dead_topics(self, topics: Tensor) -> Tensor:
        """Restart each all-zero topic from a location that the others reconstruct worst."""
        dead_indices = (topics[:, : self.channel_count].norm(dim=1) == 0).nonzero()[:, 0]
        if not len(dead_indices):
            return topics
        block = next(iter(self.iter_blocks()))
        visible = self._select_columns(topics, block)
        residual = block.values - project(block.values, visible) @ visible
        residual = residual if self.signed else residual.relu_()
        worst = residual[residual.norm(dim=1).topk(min(len(dead_indices), len(residual))).indices]
        topics = topics.clone()
        topics[dead_indices[: len(worst)], : worst.shape[1]] = worst / worst.norm(dim=1, keepdim=True).clamp_min(1e-30)
        return topics
