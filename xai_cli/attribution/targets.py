"""The variants V1 to V4 (equations 4 to 7 of Bello et al.): the initial relevance of a traced batch."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

import xai_cli.attribution.handlers  # noqa: F401 (fills the operator registry)
from xai_cli.attribution.backward import backpropagate_signals
from xai_cli.attribution.blockwise import propagate_blockwise
from xai_cli.attribution.composites import Composite
from xai_cli.attribution.heads import Granule, find_heads, select_units
from xai_cli.attribution.lattice import smooth_map
from xai_cli.attribution.layers import build_affine_layer
from xai_cli.attribution.propagation import Propagation
from xai_cli.errors import InputError
from xai_cli.tracing.analysis import GraphAnalysis
from xai_cli.tracing.graph import Graph, Value
from xai_cli.tracing.outputs import DecisionRule, require_logits, reshape_logits

VARIANTS = ("v1", "v2", "v3", "v4")
NO_LABEL = -1
ALL_OUTPUTS = sys.maxsize

type LabelSelection = Sequence[int] | int | None


class ConservationTerms(NamedTuple):
    """output = attributed + absorbed + lost, for each explanation. No term is derived from the others.

    Attributes:
        output: The sum of the explained logits.
        attributed: The relevance that reached the inputs.
        absorbed: The relevance of biases and other constants.
        lost: The relevance that stabilizers and non-conservative rules did not pass on.
    """

    output: Tensor
    attributed: Tensor
    absorbed: Tensor
    lost: Tensor


@dataclass(frozen=True)
class LrpConfig:
    """Everything but the variant that determines an explanation.

    Attributes:
        composite: The rules.
        decision: Which labels are active.
        granule: How V4 pools them: "sum", "mean" or "max".
        references: Rows (R, ...) to explain against, in place of the rules of `composite`.
    """

    composite: Composite
    decision: DecisionRule
    granule: str = "sum"
    references: Tensor | None = None

    def __post_init__(self) -> None:
        if self.granule not in ("sum", "mean", "max"):
            raise InputError(f"granule is {self.granule!r}; it must be sum, mean or max.")


def select_label_indices(outputs: Tensor, decision: DecisionRule, labels: LabelSelection) -> Tensor:
    """Return the label indices (rows, slots) that V3 explains for the logits `outputs`, padded with −1.

    `labels` is a list of indices for all rows; or None for each row's active labels; or a count, for the active
    labels and then the most likely others up to that count.
    """
    row_count, label_count = outputs.shape
    if isinstance(labels, int) and labels >= label_count:
        return torch.arange(label_count, device=outputs.device).expand(row_count, -1)
    if labels is not None and not isinstance(labels, int):
        if len(labels) == 0 or not all(0 <= label < label_count for label in labels):
            raise InputError(f"labels is {list(labels)}; the model's outputs are numbered 0 to {label_count - 1}.")
        return torch.tensor(list(labels), device=outputs.device).expand(row_count, -1)
    is_selected = decision.select_targets(outputs) != 0
    if labels:
        is_selected.scatter_(1, outputs.topk(labels).indices, True)
    slot_count = int(is_selected.count_nonzero(1).max()) if decision.task == "multi-label" else labels or 1
    indices = torch.where(is_selected, torch.arange(label_count, device=outputs.device), label_count)
    indices = indices.topk(max(1, slot_count), largest=False).values
    return indices.masked_fill(indices == label_count, NO_LABEL)


class TracedBatch:
    """One traced batch, from which any number of explanations can be computed.

    Attributes:
        graph: The trace.
        outputs: The logits, (rows, labels).
        active: Each logit's weight in V2, from `DecisionRule.select_targets`.
    """

    def __init__(self, graph: Graph, config: LrpConfig) -> None:
        self.graph = graph
        self.config = config
        self.logits = require_logits(graph)
        self.outputs = reshape_logits(self.logits.tensor, graph.row_count)
        self.active = config.decision.select_targets(self.outputs)
        self.analysis = GraphAnalysis(graph)
        self.rules = config.composite.resolve_rules(self.analysis)
        self._is_binary = config.decision.is_binary(self.outputs.shape[1])

    def select_labels(self, labels: LabelSelection) -> Tensor:
        """Return the label indices (rows, slots) that V3 explains. See `select_label_indices`."""
        return select_label_indices(self.outputs, self.config.decision, labels)

    def compute_relevance(
        self, variant: str, label_indices: Tensor | None = None, stop: Value | None = None
    ) -> tuple[Tensor, ConservationTerms]:
        """Return relevance (explanations, *stop shape), and its conservation terms (explanations, rows).

        Args:
            variant: "v1" to "v4". V3 has one explanation for each slot, and the others have one.
            label_indices: V3's labels, from `select_labels`.
            stop: The value whose relevance is returned; the model's input by default.
        """
        stop = stop or self.graph.input
        propagation = Propagation(self.rules, stop, self._create_granule(variant))
        if label_indices is None or self._is_binary:
            initial = self._compute_initial_relevance(variant)
            start = {self.logits: initial.reshape(1, *self.logits.tensor.shape)}
        else:
            initial, start = self._start_at_labels(label_indices.T, propagation)
        relevance = self._run_backward_pass(start, propagation)
        output = initial.sum(-1)
        attributed = propagation.sum_relevance(stop, relevance)
        recorded = (propagation.absorbed, propagation.lost)
        terms = [output, attributed, *(torch.zeros_like(output) if term is None else term for term in recorded)]
        if label_indices is not None and self._is_binary:  # the single logit's explanation fills every slot
            slot_count = label_indices.shape[1]
            relevance, *terms = (part.expand(slot_count, *part.shape[1:]).clone() for part in (relevance, *terms))
        return relevance, ConservationTerms(*terms)

    def propagate_relevance(self, source: Value, relevance: Tensor, stop: Value | None = None) -> Tensor:
        """Propagate `relevance` (explanations, *source shape) back to `stop`, by default the model's input."""
        return self._run_backward_pass({source: relevance}, Propagation(self.rules, stop or self.graph.input))

    def _run_backward_pass(self, start: Mapping[Value, Tensor], propagation: Propagation) -> Tensor:
        is_map = propagation.stop is self.graph.input
        if is_map and self.rules.is_blockwise:
            relevance = propagate_blockwise(start, propagation)
        else:
            relevance = backpropagate_signals(self.graph, start, propagation.propagate_node, propagation.stop)
        return smooth_map(relevance) if is_map and self.rules.removes_lattice else relevance

    def _create_granule(self, variant: str) -> Granule | None:
        # A binary classifier's negative class is its unit with negated weights, which sign-splitting rules tell apart.
        if variant != "v4" and not self._is_binary:
            return None
        heads = find_heads(self.graph, self.logits, self.outputs.shape[1])
        if heads:
            return Granule(heads, self.active, self.config.granule if variant == "v4" else "sum")
        if variant == "v4":
            raise InputError(
                "V4 pools the weights of a last dense layer with one unit for each label, but the model has no such "
                "layer. Use V2."
            )
        return None

    def _compute_initial_relevance(self, variant: str) -> Tensor:
        """Return (1, rows, labels). Under V4 it sums to the granule's output."""
        initial = (self.outputs if variant == "v1" and not self._is_binary else self.outputs * self.active)[None]
        if variant != "v4" or self.config.granule == "sum":
            return initial
        if self.config.granule == "mean":
            return initial / self.active.abs().sum(1, keepdim=True).clamp_min(1)
        largest = initial.masked_fill(self.active == 0, -torch.inf).argmax(-1, keepdim=True)
        return torch.zeros_like(initial).scatter_(-1, largest, initial.gather(-1, largest))

    def _start_at_labels(self, label_indices: Tensor, propagation: Propagation) -> tuple[Tensor, dict[Value, Tensor]]:
        """Return V3's logits (explanations, rows, 1) for `label_indices` (explanations, rows), and the signals."""
        units = label_indices.clamp(min=0)
        initial = (self.outputs.T.gather(0, units) * (label_indices != NO_LABEL)).unsqueeze(-1)
        last_node = self.graph.nodes.get(self.logits)
        can_select = self.logits.tensor is self.outputs and propagation.stop is not self.logits
        if can_select and last_node and last_node.name == "linear" and (head := build_affine_layer(last_node)):
            layer = select_units(head, units, initial)
            return initial, dict(propagation.propagate_layer(last_node, layer, self.logits, initial))
        one_hot = initial.new_zeros(len(units), *self.outputs.shape).scatter_(2, units[..., None], initial)
        return initial, {self.logits: one_hot.reshape(len(units), *self.logits.tensor.shape)}
