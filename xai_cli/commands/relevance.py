"""What the three LRP commands share: their rows, their configuration, and relevance by attribute."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from xai_cli.attribution.composites import Composite
from xai_cli.attribution.explanation import Explanation
from xai_cli.attribution.lrp import explain_variants
from xai_cli.attribution.targets import ALL_OUTPUTS, LabelSelection, LrpConfig
from xai_cli.config.schema import AUTO_RULE
from xai_cli.datasets.splits import sample_across_labels, sample_indices
from xai_cli.errors import InputError, suggest_choice
from xai_cli.pipeline.experiment import Experiment, Setup
from xai_cli.pipeline.preparation import prepare_models
from xai_cli.pipeline.references import load_references, scale_references
from xai_cli.pipeline.table_models import TableExperiment
from xai_cli.pipeline.tables import TableSetup
lazy from xai_cli.commands.rule_choice import RuleChoice, choose_rule
lazy from xai_cli.pipeline.image_models import prepare_backbone
lazy from xai_cli.pipeline.images import ImageSetup

ALL_LABELS = "(all)"
_BATCH_ELEMENT_COUNT = 2**20
_MAX_SUGGESTION_CANDIDATES = 2000
_MIN_SORTED_ROWS = 512


@dataclass(frozen=True)
class Relevance:
    """One variant's E explanations, in row order. A row with nothing to explain has none.

    Attributes:
        rows: (E,) the row index of each explanation.
        values: (E, attributes).
        account: (E, 4) the fields of `ConservationTerms`.
        targets: (E, L) of bool, the labels that each explanation covers; or (E,), its one label index.
        label_count: L.
    """

    rows: np.ndarray
    values: Tensor
    account: Tensor
    targets: Tensor
    label_count: int

    @cached_property
    def labels(self) -> Tensor:
        """(E, L) of bool: the labels that each explanation covers."""
        return self.targets if self.targets.ndim == 2 else self.targets[:, None] == torch.arange(self.label_count)

    def select_explanations(self, positions: np.ndarray) -> Relevance:
        """Return the explanations at `positions`, which are indices or a mask."""
        tensors = (tensor[torch.from_numpy(positions)] for tensor in (self.values, self.account, self.targets))
        values, account, targets = tensors
        return Relevance(self.rows[positions], values, account, targets, self.label_count)


def concatenate_relevance(parts: Sequence[Relevance]) -> Relevance:
    """Return the explanations of all `parts` in row order."""
    rows = np.concatenate([part.rows for part in parts])
    if len(parts) == 1 and (rows[:-1] <= rows[1:]).all():
        return parts[0]
    values = torch.cat([part.values for part in parts])
    account = torch.cat([part.account for part in parts])
    targets = torch.cat([part.targets for part in parts])
    return Relevance(rows, values, account, targets, parts[0].label_count).select_explanations(
        rows.argsort(kind="stable")
    )


def prepare_explainer(setup: Setup) -> Explainer:
    """Validate the `lrp` section, and then train or load the models, so that a bad setting wastes no training."""
    dataset = setup.dataset
    settings = setup.config.lrp
    if not dataset.label_names:
        setup.require_labels()
    labels = _find_indices(settings.labels, dataset.label_names, "lrp.labels", allow_globs=True) or None
    plotted = np.array(_find_indices(settings.plot, list(dataset.names), "lrp.plot"), dtype=int)
    if not isinstance(setup, TableSetup):
        assert isinstance(setup, ImageSetup)
        if settings.reference == "data":
            raise InputError("lrp.reference=data is for tables, but the data is images. Leave the key out.")
        # V1 reaches every operator, and unlike V4 needs no head, which may not be trained yet.
        Explainer(prepare_backbone(setup), labels, plotted).explain_batch(0, np.arange(1), ["v1"])
    experiment = prepare_models(setup)
    setup.run.record["lrp"] = {"variants": setup.settings.lrp_variants, "rule": setup.settings.lrp_rule_description}
    references = None
    if isinstance(experiment, TableExperiment) and setup.settings.uses_references:
        references, source = load_references(experiment)
        setup.run.record["lrp"] |= {"references": len(references), "reference_source": source}
        if settings.rule not in (None, AUTO_RULE) or settings.layers:
            setup.run.add_note("lrp.reference=data takes precedence over lrp.rule and lrp.layers.")
    explainer = Explainer(experiment, labels, plotted, references)
    if not setup.settings.selects_lrp_rule:
        return explainer
    choice = choose_rule(experiment, explainer.build_lrp_config(0), explainer.select_rows())
    setup.run.record["lrp"]["rule"] = choice.rule
    return replace(explainer, rule_choice=choice)


@dataclass(frozen=True)
class Explainer:
    """Explains the rows of an experiment, each with the model that held it out.

    Attributes:
        experiment: The data and the models.
        labels: The label indices of `lrp.labels`, or None if it is unset.
        plotted: The row indices of `lrp.plot`.
        references: The encoded reference rows of a table, or None to explain against zero.
        rule_choice: The preset that `lrp.rule=auto` chose for images.
    """

    experiment: Experiment
    labels: list[int] | None
    plotted: np.ndarray
    references: np.ndarray | None = None
    rule_choice: RuleChoice | None = None

    @property
    def variants(self) -> list[str]:
        return self.experiment.settings.lrp_variants

    @property
    def batch_size(self) -> int:
        row_size = self.experiment.dataset.attribute_groups.index.numel() * len(self.labels or [0])
        return max(1, _BATCH_ELEMENT_COUNT // row_size)

    def select_rows(self, include_new_data: bool = False) -> np.ndarray:
        """Return the sorted indices that `lrp.rows` selects; all if none is held out.

        With `include_new_data`, every row of new data is selected, even if the model may have been trained on it.
        """
        experiment = self.experiment
        dataset = experiment.dataset
        rows = np.flatnonzero(dataset.split.held_out)
        if experiment.config.lrp.rows == "all" or (include_new_data and dataset.is_new_data) or not len(rows):
            rows = np.arange(len(dataset))
        max_rows = experiment.settings.max_explained_rows
        if max_rows and len(rows) > max_rows:
            experiment.run.add_note(f"{max_rows} of {len(rows):,} images were sampled; lrp.max_images sets how many.")
            rows = sample_across_labels(rows, dataset.labels, max_rows, experiment.config.seed)
        return rows

    def build_lrp_config(self, fold: int, threshold: float | None = None) -> LrpConfig:
        """Return the configuration for the model of `fold`. `threshold` overrides `lrp.threshold`."""
        experiment = self.experiment
        settings = experiment.config.lrp
        configured_rule = None if settings.rule == AUTO_RULE else settings.rule
        composite = Composite(
            self.rule_choice.rule if self.rule_choice else configured_rule,
            settings.layers,
            settings.alpha,
            settings.beta,
            settings.gamma,
            settings.epsilon,
            getattr(experiment.models, "bounds", None),
            settings.attention,
            root="backbone" if experiment.dataset.kind == "image" else "",
        )
        decision = experiment.decision_rule
        config = LrpConfig(
            composite, decision if threshold is None else replace(decision, threshold=threshold), settings.granule
        )
        if self.references is None:
            return config
        assert isinstance(experiment, TableExperiment)
        return replace(config, references=scale_references(self.references, experiment.models, fold))

    def explain_batch(
        self,
        fold: int,
        rows: np.ndarray,
        variants: Sequence[str] | None = None,
        threshold: float | None = None,
        labels: LabelSelection = None,
    ) -> dict[str, Explanation]:
        """Explain `rows` with the model of `fold`. `variants`, `threshold` and `labels` override the config."""
        models = self.experiment.models
        explanations = explain_variants(
            models.get_module(fold),
            models.load_inputs(fold, rows),
            self.build_lrp_config(fold, threshold),
            variants or self.variants,
            labels or self.labels,
        )
        for explanation in explanations.values():
            if len(invalid := (~explanation.account.attributed.isfinite()).nonzero()):
                name = self.experiment.dataset.names[rows[int(invalid[0, 0])]]
                raise InputError(f"The relevance of {name!r} is not finite. Check its values, or change lrp.rule.")
        return explanations

    def flatten_explanation(self, rows: np.ndarray, variant: str, explanation: Explanation) -> Relevance:
        """Return the non-empty explanations of `rows`, summed by attribute, on the CPU."""
        dataset = self.experiment.dataset
        is_explained = explanation.explained
        positions = is_explained.nonzero()[:, 0]
        if dataset.has_single_logit:
            targets = explanation.outputs[positions] > 0
        elif explanation.labels is not None:
            targets = explanation.labels[is_explained]
        else:
            targets = torch.ones_like(explanation.active) if variant == "v1" else explanation.active[is_explained]
        values = dataset.attribute_groups.sum_relevance(explanation.relevance)[is_explained]
        account = torch.stack(explanation.account, -1)[is_explained]
        label_count = explanation.outputs.shape[1]
        return Relevance(rows[positions.cpu().numpy()], values.cpu(), account.cpu(), targets.cpu(), label_count)

    def compute_relevance(
        self,
        rows: np.ndarray,
        variants: Sequence[str] | None = None,
        threshold: float | None = None,
        labels: LabelSelection = None,
    ) -> dict[str, Relevance]:
        """Return each variant's relevance by attribute for the sorted `rows`. See `explain_batch`."""
        parts: dict[str, list[Relevance]] = {variant: [] for variant in variants or self.variants}
        has_padded_slots = "v3" in parts and not isinstance(labels or self.labels, list) and labels != ALL_OUTPUTS
        for fold, indices in self.experiment.dataset.iter_folds(rows, self.batch_size):
            batch = (
                self._sort_by_label_count(indices) if has_padded_slots and len(indices) >= _MIN_SORTED_ROWS else indices
            )
            for variant, explanation in self.explain_batch(fold, batch, variants, threshold, labels).items():
                parts[variant].append(self.flatten_explanation(batch, variant, explanation))
        return {variant: concatenate_relevance(variant_parts) for variant, variant_parts in parts.items()}

    def _sort_by_label_count(self, rows: np.ndarray) -> np.ndarray:
        """V3 pads each row to the most labels in its batch, so rows with equal counts are put together."""
        targets = self.experiment.decision_rule.select_targets(self.experiment.models.compute_logits(rows))
        return rows[targets.count_nonzero(1).argsort(descending=True, stable=True).numpy()]

    def sample_predicted_rows(self, rows: np.ndarray, max_count: int) -> np.ndarray:
        """Return a sample of the `rows` that have a predicted label, since the others have no V2 ranking."""
        logits = self.experiment.models.compute_logits(rows)
        has_label = self.experiment.decision_rule.select_targets(logits).any(1).numpy()
        self.report_unexplained(int((~has_label).sum()), len(rows))
        return sample_indices(rows[has_label], max_count, self.experiment.config.seed)

    def report_unexplained(self, count: int, row_count: int) -> None:
        """Add a note if `count` of `row_count` rows have no predicted label."""
        if count:
            self.experiment.run.add_note(
                f"{count:,} of {row_count:,} rows have no predicted label, so they have no V2 or V4 explanation and "
                "are in no ranking. For rare labels, train with train.thresholds=tuned or data.none_label."
            )


def _find_indices(patterns: Sequence[str], names: list[str], key: str, allow_globs: bool = False) -> list[int]:
    """Return the indices in `names` that the `patterns` of the config key `key` match. An exact name wins."""
    indices = []
    for pattern in patterns:
        if pattern in names:
            indices.append(names.index(pattern))
        elif allow_globs and (matches := [index for index, name in enumerate(names) if fnmatchcase(name, pattern)]):
            indices += matches
        else:
            suggestion = suggest_choice(pattern, names[:_MAX_SUGGESTION_CANDIDATES])
            raise InputError(f"{key} names {pattern!r}, which is not there. {suggestion}")
    return list(dict.fromkeys(indices))
