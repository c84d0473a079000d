"""Trace an input in batches that fit the device, and collect their explanations."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from xai_cli.attribution.explanation import Explanation
from xai_cli.attribution.targets import ConservationTerms, LrpConfig, TracedBatch
from xai_cli.backend import get_view_base
from xai_cli.errors import InputError
from xai_cli.tensors import allocate_tensor, get_reference_tensor, run_in_batches
from xai_cli.tracing.graph import Graph
from xai_cli.tracing.recorder import trace_model

_FIRST_BATCH_ELEMENTS = 2**16
_CPU_CACHE_ELEMENTS = 2**22
_MAX_TRACE_ELEMENTS = 2**27
_ACTIVATIONS_PER_WEIGHT = 4  # below this, reading the weights takes longer than computing with them
_MAX_IMAGE_SIGNAL_ELEMENTS = 2**23
_BATCH_DEPENDENCE_TOLERANCE = 1e-3


def iter_traced_batches[Result](
    model: nn.Module,
    x: Tensor,
    config: LrpConfig,
    process_batch: Callable[[slice, TracedBatch, int], Result],
    explanations_per_row: int = 1,
) -> Iterator[Result]:
    """Trace `x` in batches whose size follows from a small first batch, and yield the result for each.

    Args:
        model: The classifier, in evaluation mode.
        x: (rows, ...), on any device.
        config: The rules.
        process_batch: Takes the batch's rows, its trace, and how many explanations one backward pass may carry.
        explanations_per_row: How many explanations `process_batch` computes for each row.
    """
    reference = get_reference_tensor(model, x)
    memory_format = torch.channels_last if x.ndim == 4 else torch.contiguous_format
    row_count = x.shape[0]
    capacity = 0

    def trace_rows(rows: slice) -> TracedBatch:
        batch = x[rows].to(reference.device, reference.dtype, copy=True, memory_format=memory_format)
        return TracedBatch(trace_model(model, batch), config)

    def process_rows(rows: slice) -> list[Result]:
        nonlocal capacity
        trace = trace_rows(rows)
        if not capacity:
            capacity = (
                1 if row_count == 1 and x.ndim == 2 and explanations_per_row == 1 else _estimate_capacity(trace.graph)
            )
        slot_count = _choose_slot_count(trace.graph, capacity)
        if trace.analysis.row_axes is not None:
            return [process_batch(rows, trace, slot_count)]
        # Without a batch axis in every tensor, relevance can be assigned to a row only by tracing that row alone.
        results = []
        for row, expected_outputs in enumerate(trace.outputs, rows.start):
            row_trace = trace_rows(slice(row, row + 1))
            require_independent_rows(row_trace.outputs[0], expected_outputs)
            results.append(process_batch(slice(row, row + 1), row_trace, slot_count))
        return results

    first_size = min(row_count, max(1, _FIRST_BATCH_ELEMENTS * row_count // (x.numel() * explanations_per_row)))
    for results in run_in_batches(process_rows, first_size, first_size):
        yield from results
    for results in run_in_batches(process_rows, row_count, max(1, capacity // explanations_per_row), first_size):
        yield from results


def require_independent_rows(outputs: Tensor, batch_outputs: Tensor) -> None:
    """Raise `InputError` unless the logits `outputs` equal those that the same rows gave in another batch."""
    if (outputs - batch_outputs).norm() > _BATCH_DEPENDENCE_TOLERANCE * batch_outputs.norm():
        raise InputError(
            "The model's output for a row depends on the other rows of its batch, so a row has no explanation of its "
            "own. Compute statistics within each row, and keep the batch on the first axis of the input."
        )


def _estimate_capacity(graph: Graph) -> int:
    """Return how many explanations to compute at once: within a CPU's cache, unless the weights are larger."""
    bases = {id(base := get_view_base(value.tensor)): base for value in (graph.input, *graph.nodes)}
    elements_per_row = sum(base.numel() for base in bases.values()) // graph.row_count
    cache_elements = _CPU_CACHE_ELEMENTS if graph.input.tensor.is_cpu else _MAX_TRACE_ELEMENTS
    weight_count = sum(weight.numel() for weight in graph.model.parameters())
    elements = min(max(cache_elements, _ACTIVATIONS_PER_WEIGHT * weight_count), _MAX_TRACE_ELEMENTS)
    return max(1, elements // elements_per_row)


def _choose_slot_count(graph: Graph, capacity: int) -> int:
    slot_count = max(1, capacity // graph.row_count)
    if graph.input.tensor.ndim < 4:
        return slot_count
    # An image's labels share the denominators of one pass, which holds the signals of only a few layers at a time.
    largest_value = max(value.tensor.numel() for value in (graph.input, *graph.nodes))
    return max(slot_count, _MAX_IMAGE_SIGNAL_ELEMENTS // largest_value)


class ExplanationCollector:
    """Copies batches into tensors that are allocated once, and extended if a V3 batch has more slots."""

    def __init__(self, row_count: int, device: torch.device) -> None:
        self.row_count = row_count
        self.device = device
        self._buffers: list[Tensor] = []
        self._single_batch: Explanation | None = None

    def add_batch(self, rows: slice, batch: Explanation) -> None:
        """Store the explanation of `rows`."""
        if rows.stop - rows.start == self.row_count and batch.outputs.device == self.device:
            self._single_batch = batch
            return
        fields = [batch.outputs, batch.active, batch.relevance, batch.explained, *batch.account]
        if batch.labels is not None:
            fields.append(batch.labels + 1)  # so that padding with 0 becomes −1
        if not self._buffers:
            self._buffers = [
                allocate_tensor((self.row_count, *field.shape[1:]), field.dtype, self.device) for field in fields
            ]
        for index, field in enumerate(fields):
            if field.shape[1:] != self._buffers[index].shape[1:]:
                slot_count = max(field.shape[1], self._buffers[index].shape[1])
                field = _pad_slots(field, slot_count)
                self._buffers[index] = _pad_slots(self._buffers[index], slot_count)
            self._buffers[index][rows] = field

    def build_explanation(self) -> Explanation:
        """Return the explanation of all rows."""
        if self._single_batch:
            return self._single_batch
        outputs, active, relevance, explained, output, attributed, absorbed, lost, *labels = self._buffers
        account = ConservationTerms(output, attributed, absorbed, lost)
        return Explanation(relevance, outputs, active, explained, account, labels[0] - 1 if labels else None)


def _pad_slots(field: Tensor, slot_count: int) -> Tensor:
    missing_count = slot_count - field.shape[1]
    return functional.pad(field, (*[0, 0] * (field.ndim - 2), 0, missing_count)) if missing_count else field
