"""Noisy linear imputation, the replacement of ROAD (Rong et al. 2022).

Each removed pixel equals the weighted mean of its eight neighbours, so the outline of the mask leaks little to the
model. The linear system is solved for a whole batch by conjugate gradients, from a coarse grid to the full one.
"""

import torch
from torch import Tensor
from torch.nn import functional

ROAD_NOISE = 0.01  # standard deviation, as a fraction of each image's range
_COARSEST_SIZE = 8
_ITERATION_COUNT = 12  # on the full grid; it doubles on each coarser grid
_MAX_ITERATION_COUNT = 48
_SPATIAL_DIMS = (2, 3)


def impute_pixels(images: Tensor, is_removed: Tensor, iteration_count: int = _ITERATION_COUNT) -> Tensor:
    """Return `images` `(N, C, H, W)` with the pixels under `is_removed` `(N, 1, H, W)` imputed, without noise."""
    known_share = (~is_removed).to(images)
    if min(images.shape[2:]) <= _COARSEST_SIZE:
        estimate = (images * known_share).sum(_SPATIAL_DIMS, True) / known_share.sum(_SPATIAL_DIMS, True).clamp_min(1)
        iteration_count = _MAX_ITERATION_COUNT
    else:
        coarse_share = functional.avg_pool2d(known_share, 2, ceil_mode=True)
        coarse = functional.avg_pool2d(images * known_share, 2, ceil_mode=True) / coarse_share.clamp_min(0.25)
        coarse = impute_pixels(coarse, coarse_share == 0, min(2 * iteration_count, _MAX_ITERATION_COUNT))
        estimate = functional.interpolate(coarse, images.shape[2:], mode="bilinear")
    return _solve_laplace_equation(torch.where(is_removed, estimate, images), 1 - known_share, iteration_count)


def _apply_tent_filter(values: Tensor) -> Tensor:
    """Convolve with (1, 2, 1) along both axes, so that direct neighbours have twice the weight of diagonal ones.

    A convolution kernel is slower on so few channels.
    """
    for dim in _SPATIAL_DIMS:
        length = values.shape[dim] - 1
        filtered = 2 * values
        filtered.narrow(dim, 1, length).add_(values.narrow(dim, 0, length))
        filtered.narrow(dim, 0, length).add_(values.narrow(dim, 1, length))
        values = filtered
    return values


def _solve_laplace_equation(solution: Tensor, is_free: Tensor, iteration_count: int) -> Tensor:
    """Update `solution` in place where `is_free` is 1, by `iteration_count` conjugate-gradient steps."""
    total_weights = _apply_tent_filter(torch.ones_like(is_free[:1]))
    tiny = torch.finfo(solution.dtype).tiny

    def apply_negative_laplacian(values: Tensor) -> Tensor:  # the centre's weight cancels
        return _apply_tent_filter(values).addcmul_(total_weights, values, value=-1).mul_(is_free)

    def compute_dot(first: Tensor, second: Tensor) -> Tensor:
        return (first * second).sum(_SPATIAL_DIMS, True)

    solution = solution.contiguous()
    residual = apply_negative_laplacian(solution)
    direction = residual.clone()
    squared_norm = compute_dot(residual, residual)
    for _ in range(iteration_count):
        change = apply_negative_laplacian(direction)
        step_size = squared_norm / (-compute_dot(direction, change)).clamp_min(tiny)
        solution.addcmul_(step_size, direction)
        residual.addcmul_(step_size, change)
        previous_squared_norm = squared_norm
        squared_norm = compute_dot(residual, residual)
        direction = torch.addcmul(residual, squared_norm / previous_squared_norm.clamp_min(tiny), direction)
    return solution
