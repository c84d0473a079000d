"""The backward pass. LRP, reference relevance and guided backpropagation differ only in what they do at a node.

A signal is a tensor shaped (explanations, *value shape): all explanations of a batch share one pass.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from xai_cli.tracing.graph import Graph, Node, Value
from xai_cli.tracing.operators import CONCATENATIONS, JOINS, LOOKUPS, PERMUTATIONS, RESHAPES, SLICES

type InputSignals = Iterable[tuple[Value, Tensor]]


def backpropagate_signals(
    graph: Graph, start: Mapping[Value, Tensor], propagate_node: Callable[[Node, Tensor], InputSignals], stop: Value
) -> Tensor:
    """Propagate the signals in `start` backwards through `graph`, and return the signal at `stop`.

    `propagate_node(node, signal)` maps the signal at a node's output to signals at earlier values.
    """
    signals = dict(start)
    for output, node in reversed(graph.nodes.items()):
        if output is stop:
            break
        if output in signals:
            for value, signal in propagate_node(node, signals.pop(output)):
                signals[value] = signals[value] + signal if value in signals else signal
    if stop in signals:
        return signals[stop]
    first_signal = next(iter(start.values()))
    return first_signal.new_zeros(len(first_signal), *stop.tensor.shape)


def sum_to_shape(signal: Tensor, shape: torch.Size) -> Tensor:
    """Undo broadcasting: return `signal` shaped (explanations, *shape), summed over the repetitions."""
    if signal.shape[1:] == shape:
        return signal
    padded_shape = (len(signal), *[1] * (signal.ndim - 1 - len(shape)), *shape)
    return signal.sum_to_size(padded_shape).reshape(len(signal), *shape)


def compute_vjp(node: Node, signal: Tensor) -> list[tuple[Value, Tensor]]:
    """Return the vector-Jacobian product of `node` for each explanation: one signal for each data input.

    Indices and masks get none. Integer data that a node only moves is treated like floating-point data.
    """
    compute_directly = _DIRECT_VJPS.get(node.name)
    if compute_directly and (signals := compute_directly(node, signal)):
        return signals
    leaves = {value: value.tensor.detach().to(signal.dtype).requires_grad_() for value in _find_data_inputs(node)}
    with torch.enable_grad():
        output = node.replay_call(leaves)
        if not output.requires_grad:
            return []
        # Of a scalar, since torch imports SymPy to check the shape of an explicit output gradient.
        totals = [(output * part).sum() for part in signal]
    inputs = list(leaves.values())
    gradients = [torch.autograd.grad(total, inputs, retain_graph=True, materialize_grads=True) for total in totals]
    stacked = [parts[0][None] if len(parts) == 1 else torch.stack(parts) for parts in zip(*gradients, strict=True)]
    return list(zip(leaves, stacked, strict=True))


def _find_data_inputs(node: Node) -> list[Value]:
    if node.name in LOOKUPS:
        return [source] if isinstance(source := node.get_argument(0, "input"), Value) else []
    if node.name == "setitem":
        return [argument for argument in node.args[::2] if isinstance(argument, Value)]
    if node.name in JOINS or not node.output.tensor.is_floating_point():
        return node.inputs
    return [value for value in node.inputs if value.tensor.is_floating_point()]


def _backpropagate_reshape(node: Node, signal: Tensor) -> list[tuple[Value, Tensor]]:
    source = node.inputs[0]
    return [(source, signal.reshape(len(signal), *source.tensor.shape))]


def _backpropagate_permutation(node: Node, signal: Tensor) -> list[tuple[Value, Tensor]]:
    source = node.inputs[0]
    axis_count = source.tensor.ndim
    # Axis i of the probe has length i + 1, so the result's shape is the permutation.
    order = list(node.replay_call({source: signal.new_empty(()).expand(*range(1, axis_count + 1))}).shape)
    return [(source, signal.permute(0, *(order.index(length) + 1 for length in range(1, axis_count + 1))))]


def _backpropagate_concatenation(node: Node, signal: Tensor) -> list[tuple[Value, Tensor]]:
    parts = node.get_argument(0, "tensors")
    tensors = [part.tensor if isinstance(part, Value) else part for part in parts]
    if any(tensor.ndim != signal.ndim - 1 for tensor in tensors):  # `cat` skips empty vectors
        return []
    axis = node.get_argument(1, "dim", node.kwargs.get("axis", 0)) % (signal.ndim - 1)
    signals = signal.split([tensor.shape[axis] for tensor in tensors], axis + 1)
    return [(part, piece) for part, piece in zip(parts, signals, strict=True) if isinstance(part, Value)]


def _backpropagate_slice(node: Node, signal: Tensor) -> list[tuple[Value, Tensor]]:
    source = node.args[0]
    if not isinstance(source, Value) or (node.name == "getitem" and not _is_basic_index(node.args[1])):
        return []
    if node.output.tensor.numel() == source.tensor.numel():
        return _backpropagate_reshape(node, signal)
    result = signal.new_zeros(len(signal), *source.tensor.shape)
    view = node.replay_call({source: result[0]})
    result.as_strided(signal.shape, (result.stride(0), *view.stride()), view.storage_offset()).copy_(signal)
    return [(source, result)]


def _backpropagate_padding(node: Node, signal: Tensor) -> list[tuple[Value, Tensor]]:
    return [] if any(node.get_argument(1, "pad")) else [(node.inputs[0], signal)]


def _backpropagate_roll(node: Node, signal: Tensor) -> list[tuple[Value, Tensor]]:
    shifts, axes = node.get_argument(1, "shifts"), node.get_argument(2, "dims")
    if not isinstance(axes, tuple | list) or not isinstance(shifts, tuple | list) or not axes:
        return []
    return [(node.inputs[0], signal.roll([-shift for shift in shifts], [axis + (axis >= 0) for axis in axes]))]


def _is_basic_index(index: Any) -> bool:
    elements = index if isinstance(index, tuple) else (index,)
    return all(type(element) in (int, slice) or element is None or element is ... for element in elements)


def _backpropagate_reduction(node: Node, signal: Tensor) -> list[tuple[Value, Tensor]]:
    source = node.inputs[0]
    shape = source.tensor.shape
    axes = node.get_argument(1, "dim", node.kwargs.get("axis"))
    if node.name.startswith("adaptive"):
        axes = range(-int(node.name[-2]), 0)
    if axes is None or axes == ():
        return []
    reduced_axes = {axis % len(shape) for axis in ([axes] if isinstance(axes, int) else axes)}
    kept_shape = torch.Size(1 if axis in reduced_axes else length for axis, length in enumerate(shape))
    if kept_shape.numel() != node.output.tensor.numel():  # a pool with more than one output position
        return []
    if node.name != "sum":
        signal = signal * (kept_shape.numel() / max(1, shape.numel()))
    return [(source, signal.reshape(len(signal), *kept_shape).expand(-1, *shape))]


# These handle all explanations in one call. An empty result means that autograd has to do it.
_DIRECT_VJPS: dict[str, Callable[[Node, Tensor], list[tuple[Value, Tensor]]]] = {
    **dict.fromkeys(RESHAPES, _backpropagate_reshape),
    **dict.fromkeys(PERMUTATIONS, _backpropagate_permutation),
    **dict.fromkeys(CONCATENATIONS, _backpropagate_concatenation),
    **dict.fromkeys(SLICES, _backpropagate_slice),
    **dict.fromkeys(("mean", "sum", "adaptive_avg_pool1d", "adaptive_avg_pool2d"), _backpropagate_reduction),
    "pad": _backpropagate_padding,
    "roll": _backpropagate_roll,
}
