"""How a layer's output maps to locations of the input, for any number of spatial axes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from xai_cli.tracing.graph import Graph, Value
from xai_cli.tracing.positions import Positions, average_axis, iterate_positions

_POSITION_TOLERANCE = 0.02  # pixels


@dataclass(frozen=True)
class FeatureLayout:
    """The layout of a layer's output, shaped (N, ...). Declare one, or get one from `trace_layouts`.

    The axes other than the batch and the channels, flattened, are the *tokens*.

    Attributes:
        channel_dim: The channel axis of the output: 1 for a CNN, 2 for a ViT, 3 for Swin.
        spatial_shape: The number of cells along each spatial axis of the input.
        prefix_token_count: The number of tokens that belong to no cell, such as class tokens.
        token_order: The token of each cell in row-major order. If None, the cells follow the prefix tokens in order.
        centers: For each axis, the centres of the cells' receptive fields as fractions of the input's size.
            If None, the cells tile the input.

    Example:
        >>> layout = FeatureLayout(channel_dim=2, spatial_shape=(2, 4), prefix_token_count=1)
        >>> layout.to_grid(torch.zeros(5, 9, 192)).shape
        torch.Size([5, 2, 4, 192])
    """

    channel_dim: int
    spatial_shape: tuple[int, ...]
    prefix_token_count: int = 0
    token_order: tuple[int, ...] | None = None
    centers: tuple[tuple[float, ...], ...] | None = None

    def to_grid(self, output: Tensor) -> Tensor:
        """Return the cells of a layer's `output`, shaped (N, *spatial_shape, channels)."""
        tokens = self._to_tokens(output)
        cells = tokens[:, self.prefix_token_count :] if self.token_order is None else tokens[:, list(self.token_order)]
        return cells.unflatten(1, self.spatial_shape)

    def get_prefix_tokens(self, output: Tensor) -> Tensor:
        """Return the tokens of `output` that belong to no cell, shaped (N, prefix_token_count, channels)."""
        return self._to_tokens(output)[:, self._list_prefix_indices()]

    def from_grid(self, grid: Tensor, shape: Sequence[int], prefix_tokens: Tensor | None = None) -> Tensor:
        """Invert `to_grid`.

        Args:
            grid: (N, *spatial_shape, channels).
            shape: The shape of the layer's output. Its batch size is ignored.
            prefix_tokens: (N or 1, prefix_token_count, channels); zeros if None.
        """
        tokens = grid.flatten(1, -2)
        if self.prefix_token_count:
            prefix = grid.new_zeros(()) if prefix_tokens is None else prefix_tokens
            tokens = torch.cat([prefix.expand(len(grid), self.prefix_token_count, grid.shape[-1]), tokens], 1)
        if self.token_order is not None:
            tokens = tokens[:, torch.tensor([*self._list_prefix_indices(), *self.token_order]).argsort()]
        token_shape = [size for dim, size in enumerate(shape) if dim not in (0, self.channel_dim % len(shape))]
        return tokens.unflatten(1, token_shape).movedim(-1, self.channel_dim)

    def resample_maps(self, maps: Tensor, size: Sequence[int]) -> Tensor:
        """Resize `maps` (N, K, *spatial_shape) to (N, K, *size), with cells at their receptive-field centres."""
        for axis, length in enumerate(size):
            maps = _apply_along_axis(self._build_interpolation(axis, length), maps, axis + 2)
        return maps

    def distribute_maps(self, maps: Tensor, size: Sequence[int]) -> Tensor:
        """Like `resample_maps`, but divide each cell's value among the pixels, so that each map keeps its sum."""
        for axis, length in enumerate(size):
            # The offset spreads a cell that lies in the padding, and so has no pixel, evenly.
            matrix = functional.normalize(self._build_interpolation(axis, length).double() + 1e-12, p=1, dim=0)
            maps = _apply_along_axis(matrix, maps, axis + 2)
        return maps

    def align_maps(self, maps: Tensor) -> Tensor:
        """Return `maps` (N, K, *spatial_shape), resampled if necessary so that their cells tile the input."""
        offsets = [
            self._get_centers(axis) * size - 0.5 - torch.arange(size) for axis, size in enumerate(self.spatial_shape)
        ]
        if torch.cat(offsets).abs().max() < 0.05:
            return maps
        return self.resample_maps(maps, [size * (4 if size < 24 else 2) for size in self.spatial_shape])

    def compute_coverage(self, masks: Tensor) -> Tensor:
        """Return the fraction of each cell inside `masks` (N, *any size), shaped (N, *spatial_shape)."""
        for axis, length in enumerate(masks.shape[1:]):
            centers = self._get_centers(axis)
            distances = ((torch.arange(length) + 0.5) / length - centers[:, None]).abs()
            radius = (centers[1] - centers[0] + 1 / length) / 2
            masks = _apply_along_axis(
                functional.normalize((radius - distances).clamp(0, 1 / length), p=1), masks, axis + 1
            )
        return masks

    def _build_interpolation(self, axis: int, length: int) -> Tensor:
        """Return (length, cells): the weights of linear interpolation between the cells' centres."""
        centers = self._get_centers(axis)
        points = ((torch.arange(length) + 0.5) / length).clamp(centers[0], centers[-1])
        upper = torch.searchsorted(centers, points).clamp(1, len(centers) - 1)
        fraction = ((points - centers[upper - 1]) / (centers[upper] - centers[upper - 1]))[:, None]
        identity = torch.eye(len(centers))
        return torch.lerp(identity[upper - 1], identity[upper], fraction)

    def _to_tokens(self, output: Tensor) -> Tensor:
        return output.movedim(self.channel_dim, -1).flatten(1, -2)

    def _list_prefix_indices(self) -> list[int]:
        if self.token_order is None:
            return list(range(self.prefix_token_count))
        return sorted(set(range(len(self.token_order) + self.prefix_token_count)) - set(self.token_order))

    def _get_centers(self, axis: int) -> Tensor:
        size = self.spatial_shape[axis]
        return (torch.arange(size) + 0.5) / size if self.centers is None else torch.tensor(self.centers[axis])


def _apply_along_axis(matrix: Tensor, values: Tensor, dim: int) -> Tensor:
    return (values.movedim(dim, -1) @ matrix.to(values).T).movedim(-1, dim)


def trace_layouts(graph: Graph, values: Iterable[Value]) -> dict[Value, FeatureLayout]:
    """Return the layout of each of `values` that is a feature map, by following the input's coordinates.

    Args:
        graph: A pass over inputs shaped (N, channels, *spatial). Only shapes are read, so N = 1 is enough and fastest.
        values: Values of the graph, such as `graph.layers.values()`. One with fewer than two cells along an axis, or
            whose positions cannot be followed, is left out of the result.
    """
    requested = set(values)
    input_shape = graph.input.tensor.shape
    layouts = {}
    for value, positions in iterate_positions(graph):
        is_candidate = value in requested and value.tensor.ndim >= 3 and len(value.tensor) == input_shape[0]
        if is_candidate and (layout := _infer_layout([axis[:1] for axis in positions], input_shape[2:])):
            layouts[value] = layout
    return layouts


def _infer_layout(positions: Positions, input_size: Sequence[int]) -> FeatureLayout | None:
    def measure_variation(dim: int) -> float:
        ends = [axis.select(dim, 0) - axis.select(dim, -1) for axis in positions]
        return sum(float(difference.abs().nan_to_num(math.inf).median()) for difference in ends)

    channel_dim = min(range(1, positions[0].ndim), key=measure_variation)
    coordinates = torch.stack([average_axis(axis, channel_dim).flatten() for axis in positions])
    tokens = coordinates.isfinite().all(0).nonzero()[:, 0]
    if not len(tokens):
        return None
    cell_indices = torch.zeros_like(tokens)
    centers = []
    for axis, size in zip(coordinates[:, tokens], input_size, strict=True):
        ordered, order = axis.sort()
        is_first = functional.pad(ordered.diff() > _POSITION_TOLERANCE, (1, 0), value=True)
        centers.append(tuple((ordered[is_first] / size).tolist()))
        cell_indices = cell_indices * len(centers[-1]) + (is_first.cumsum(0) - 1)[order.argsort()]
    spatial_shape = tuple(map(len, centers))
    if min(spatial_shape) < 2 or not math.prod(spatial_shape) == len(tokens) == len(cell_indices.unique()):
        return None
    token_order = tokens[cell_indices.argsort()]
    prefix_token_count = coordinates.shape[1] - len(tokens)
    is_ordered = torch.equal(token_order, torch.arange(prefix_token_count, coordinates.shape[1]))
    order_or_none = None if is_ordered else tuple(token_order.tolist())
    return FeatureLayout(channel_dim, spatial_shape, prefix_token_count, order_or_none, tuple(centers))
