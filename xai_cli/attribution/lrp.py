"""`explain`: layer-wise relevance propagation for any number of rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from xai_cli.attribution.batching import ExplanationCollector, iter_traced_batches
from xai_cli.attribution.composites import Composite
from xai_cli.attribution.explanation import Explanation as Explanation
from xai_cli.attribution.explanation import Label, attach_names, find_label_index
from xai_cli.attribution.reference.relevance import explain_against_references
from xai_cli.attribution.rules import DEFAULT_EPSILON, Bounds, Rule
from xai_cli.attribution.targets import (
    ALL_OUTPUTS,
    NO_LABEL,
    VARIANTS,
    ConservationTerms,
    LabelSelection,
    LrpConfig,
    TracedBatch,
)
from xai_cli.errors import InputError
from xai_cli.tensors import Array, align_columns, to_tensor, use_eval_mode
from xai_cli.tracing.inputs import MultiInputModel, merge_inputs
from xai_cli.tracing.outputs import DecisionRule

# More labels are explained in groups, or a batch would have too few rows to repay the cost of tracing it.
_MAX_LABELS_PER_PASS = 16
MAX_REFERENCE_ROWS = 256


def explain(
    model: nn.Module,
    x: Array | tuple[Array | None, ...],
    *,
    variant: str = "v2",
    reference: Array | tuple[Array | None, ...] | None = None,
    rule: str | Rule | None = None,
    layer_rules: Mapping[str, str | Rule] | None = None,
    alpha: float | None = None,
    beta: float | None = None,
    gamma: float | None = None,
    epsilon: float = DEFAULT_EPSILON,
    bounds: Bounds | None = None,
    attention: str | None = None,
    task: str = "multi-label",
    threshold: float = 0.0,
    labels: Sequence[Label] | None = None,
    label_names: Sequence[str] | None = None,
    granule: str = "sum",
) -> Explanation:
    """Distribute a classifier's logits over the elements of each row of `x`.

    Args:
        model: Any classifier. It is not modified.
        x: The input, shaped (rows, ...), or a tuple with one array for each positional argument of `model`.
        variant: What is explained. "v1": all logits; "v2": those of the predicted labels; "v3": each label
            separately; "v4": one unit that pools the predicted labels.
        reference: Rows like those of `x`, such as training rows. Relevance then sums to the output minus its mean
            over these rows (DeepLIFT's rescale rule). Of more than 256 rows, a fixed sample is used.
        rule: A rule or its name for all layers, or a preset such as "cp-lrp-0.05". None chooses by architecture.
        layer_rules: Rules or rule names by module name or glob.
        alpha: α of "alpha-beta" (2) and "weight-split" (0.5).
        beta: β of "alpha-beta" (α − 1) and "weight-split" (1 − α).
        gamma: γ of "gamma" (0.25), or of the default preset.
        epsilon: The stabilizer of every division.
        bounds: The lowest and highest possible input, for "bounded". By default, each row's extremes.
        attention: "cp-lrp" or "attn-lrp". By default the preset's choice, and otherwise "cp-lrp".
        task: "multi-label", or "single-label" to explain the predicted class.
        threshold: Under "multi-label", a label is predicted when its logit exceeds this.
        labels: The outputs that V3 explains, by index or name. By default all with `reference`, and otherwise each
            row's predicted ones.
        label_names: The names of the model's outputs, in order.
        granule: How V4 pools: "sum", "mean" or "max".

    Returns:
        An `Explanation` whose `relevance` is shaped like `x`, or (rows, slots, ...) under V3.

    Example:
        >>> model = nn.Sequential(nn.Linear(8, 16), nn.SELU(), nn.Linear(16, 3))
        >>> explain(model, torch.randn(100, 8), variant="v3", labels=[0, 2]).relevance.shape
        torch.Size([100, 2, 8])
    """
    if variant not in VARIANTS:
        raise InputError(f"variant is {variant!r}; it must be one of {', '.join(VARIANTS)}.")
    if labels is not None and variant != "v3":
        raise InputError("labels chooses what V3 explains. Pass variant='v3' with it.")
    merged_model, inputs = merge_inputs(model, x)
    root = "" if merged_model is model else "model"
    composite = Composite(rule, layer_rules or {}, alpha, beta, gamma, epsilon, bounds, attention, root)
    config = LrpConfig(composite, DecisionRule(task, threshold), granule)
    indices = None if labels is None else [find_label_index(label, label_names) for label in labels]
    selection: LabelSelection = indices
    if reference is not None:
        if rule is not None or layer_rules:
            raise InputError("rule and layer_rules explain against zero. Pass them without reference.")
        reference = align_columns(reference, x)
        config = replace(config, references=_sample_references(merge_inputs(model, reference, "reference")[1]))
        selection = ALL_OUTPUTS if indices is None else indices
    explanation = explain_variants(merged_model, inputs, config, [variant], selection)[variant]
    if isinstance(merged_model, MultiInputModel) and merged_model is not model:
        explanation = replace(explanation, input_relevance=merged_model.split_columns(explanation.relevance))
    return attach_names(explanation, x, label_names, task)


def _sample_references(rows: Tensor) -> Tensor:
    if len(rows) <= MAX_REFERENCE_ROWS:
        return rows
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:MAX_REFERENCE_ROWS]]


def explain_variants(
    model: nn.Module, x: Array, config: LrpConfig, variants: Sequence[str], labels: LabelSelection = None
) -> dict[str, Explanation]:
    """Return an explanation of `x` (rows, ...) for each of `variants`, from one forward pass. See `explain`."""
    with use_eval_mode(model):
        x = to_tensor(x, "x")
        if config.references is not None:
            return explain_against_references(model, x, config, variants, labels)
        collectors = {variant: ExplanationCollector(len(x), x.device) for variant in variants}

        def explain_rows(rows: slice, trace: TracedBatch, slots_per_pass: int) -> None:
            for variant, collector in collectors.items():
                collector.add_batch(rows, _explain_trace(trace, variant, labels, slots_per_pass))

        label_count = labels if isinstance(labels, int) else 1 if labels is None else len(labels)
        explanations_per_row = min(label_count, _MAX_LABELS_PER_PASS) if "v3" in variants else 1
        for _ in iter_traced_batches(model, x, config, explain_rows, max(1, explanations_per_row)):
            pass
        return {variant: collector.build_explanation() for variant, collector in collectors.items()}


def _explain_trace(trace: TracedBatch, variant: str, labels: LabelSelection, slots_per_pass: int) -> Explanation:
    active = trace.active.bool()
    if variant != "v3":
        relevance, account = trace.compute_relevance(variant)
        # On a CPU, the floating-point reduction is several times as fast as `active.any(1)`.
        explained = trace.active.abs().amax(1) > 0 if variant != "v1" else active.new_ones(len(active))
        account = ConservationTerms(*(term[0] for term in account))
        return Explanation(relevance[0], trace.outputs, active, explained, account)
    label_indices = trace.select_labels(labels)
    groups = [trace.compute_relevance(variant, group) for group in label_indices.split(slots_per_pass, 1)]
    fields = zip(*((relevance, *account) for relevance, account in groups), strict=True)
    relevance, *terms = ((torch.cat(parts) if len(parts) > 1 else parts[0]).transpose(0, 1) for parts in fields)
    explained = label_indices != NO_LABEL
    return Explanation(relevance, trace.outputs, active, explained, ConservationTerms(*terms), label_indices)
