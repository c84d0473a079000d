"""Track the batch through a graph. Windows, attention heads and ensembles move it, or merge it into other axes."""

import math
import warnings
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from xai_cli.tracing.graph import Graph, Node, Value
from xai_cli.tracing.operators import ATTENTION, CONTRACTIONS, PERMUTATIONS, RESHAPES

_AXIS_REORDERING = PERMUTATIONS | CONTRACTIONS | {"getitem"}


class RowAxis(NamedTuple):
    """Index `i` along `axis` belongs to the row `i // stride % row_count` of the batch."""

    axis: int
    stride: int = 1


def infer_row_axes(graph: Graph) -> dict[Value, RowAxis] | None:
    """Return the row axis of each value that the output depends on, or None if some value has no such axis."""
    row_axes = {graph.input: RowAxis(0)}
    for node in graph.find_upstream_nodes(graph.output):
        row_axis = _infer_output_axis(node, row_axes, graph.row_count) if node.inputs else RowAxis(0)
        if row_axis is None:
            return None
        row_axes[node.output] = row_axis
    return row_axes


def _infer_output_axis(node: Node, row_axes: Mapping[Value, RowAxis], row_count: int) -> RowAxis | None:
    source = node.inputs[0]
    axis, stride = row_axes[source]
    input_shape = source.tensor.shape
    shape = node.output.tensor.shape
    if node.name in RESHAPES:
        return _locate_rows(shape, stride * math.prod(input_shape[axis + 1 :]), row_count)
    if node.name == ATTENTION and axis >= len(input_shape) - 2:  # the rows are its tokens
        return None
    length = input_shape[axis]
    if len(shape) == len(input_shape) and node.name not in _AXIS_REORDERING:
        return RowAxis(axis, stride) if shape[axis] == length else None
    # The lengths alone are ambiguous. Repeat the call on an empty batch and find the empty axis.
    empty_inputs = {value: value.tensor.narrow(row_axes[value].axis, 0, 0) for value in node.inputs}
    try:
        with warnings.catch_warnings(action="ignore"):
            empty_shape = node.replay_call(empty_inputs).shape
        candidates = [index for index, size in enumerate(empty_shape) if size == 0 and shape[index : index + 1] != (0,)]
        if len(candidates) > 1:  # a product of rows with rows
            return None
    except IndexError:  # it indexes single rows
        return None
    except RuntimeError:  # an argument holds the batch size, as in `expand`
        candidates = [axis + len(shape) - len(input_shape), axis]
    matches = [index for index in candidates if 0 <= index < len(shape) and shape[index] == length]
    return RowAxis(matches[0], stride) if matches else None


def _locate_rows(shape: tuple[int, ...], flat_stride: int, row_count: int) -> RowAxis | None:
    """Return the row axis of a tensor in whose row-major order the row changes every `flat_stride` elements."""
    for axis, length in enumerate(shape):
        axis_stride = math.prod(shape[axis + 1 :])
        if axis_stride and flat_stride % axis_stride == 0 and axis_stride * length % (flat_stride * row_count) == 0:
            return RowAxis(axis, flat_stride // axis_stride)
    return None


def sum_by_row(amounts: Tensor, row_axis: RowAxis, row_count: int) -> Tensor:
    """Sum `amounts` (explanations, *value shape) to (explanations, rows). Other axes may already have length 1."""
    shape = amounts.shape
    if row_count == 1 and shape[1:2] != (1,):
        return amounts.reshape(shape[0], 1, -1).sum(2)
    if len(shape) > 2:
        amounts = amounts.sum([axis for axis in range(1, len(shape)) if axis != row_axis.axis + 1])
    if amounts.shape[1] == row_count:
        return amounts
    return amounts.reshape(len(amounts), -1, row_count, row_axis.stride).sum((1, 3))
