"""The report of `explain-lrp`: the parts that tables and images share, and the overview of attributes."""

from pathlib import Path

import pandas as pd

from xai_cli.reporting.formatting import (
    VARIANT_ORDER,
    format_count,
    format_percent,
    format_term,
    get_row_noun,
    join_phrases,
    quote_name,
)
from xai_cli.reporting.run_files import ALL_LABELS, load_table
from xai_cli.reporting.section import Section, Topic
from xai_cli.reporting.sections.verdicts import build_spot_check_sections, describe_spot_check
from xai_cli.storage.run_directory import Run
from xai_cli.storage.schemas import relevance as schemas
lazy from xai_cli.reporting.figure_files import save_figure
lazy from xai_cli.reporting.plots.grids import plot_matrix
lazy from xai_cli.reporting.sections import examples, label_effects, pixels

_MAX_LABELS = 20
_MAX_ATTRIBUTES = 24
_MAX_LOST_SHARE = 0.05
_MAX_ABSORBED_RATIO = 3


def list_findings(run: Run) -> list[str]:
    if run.record.get("kind") == "image":
        findings = pixels.list_findings(run)
    else:
        findings = label_effects.list_findings(run) or _describe_top_attributes(run)
    findings += describe_spot_check(run)
    results = run.record["results"]
    if results.get("lost_share", 0) > _MAX_LOST_SHARE:
        findings.append(
            "This rule does not conserve relevance here, so the values do not add up to the model's output."
        )
    is_mostly_absorbed = results.get("absorbed_share", 0) > _MAX_ABSORBED_RATIO * results.get("attributed_share", 0)
    if is_mostly_absorbed and not examples.has_references(run):
        findings.append(
            "The network's biases absorb most of the output, so the explanation shows only a small part of it."
        )
    return findings


def build_sections(run: Run) -> list[Section]:
    if run.record.get("kind") == "image":
        sections = pixels.build_sections(run)
    else:
        sections = [*label_effects.build_sections(run), *_build_overview(run), *examples.build_sections(run)]
    return [*sections, *build_spot_check_sections(run), *_build_account_sections(run)]


def _select_variant(importance: pd.DataFrame, order: tuple[str, ...]) -> tuple[str, pd.DataFrame]:
    present = set(importance["variant"].unique())
    variant = next(name for name in order if name in present)
    return variant, importance[importance["variant"] == variant]


def _describe_top_attributes(run: Run) -> list[str]:
    if (importance := load_table(run, schemas.IMPORTANCE.path)).empty:
        return ["No row has a predicted label, so there was nothing to explain."]
    _, importance = _select_variant(importance, VARIANT_ORDER)
    overall = importance[importance["label"] == ALL_LABELS]
    if not (total := overall["mean_absolute"].sum()):
        return ["No attribute received any relevance."]
    top = overall.nlargest(3, "mean_absolute")
    return [
        f"Over {format_count(top['rows'].iloc[0], 'explanation')}, the model relied most on "
        f"{join_phrases(map(quote_name, top['attribute']))}: "
        f"{format_percent(top['mean_absolute'].sum() / total)} of the relevance "
        f"given to its {format_count(len(overall), 'attribute')}."
    ]


def _build_overview(run: Run) -> list[Section]:
    subtitle = ""
    if (importance := load_table(run, schemas.RANKING.path)).empty:
        if (importance := load_table(run, schemas.IMPORTANCE.path)).empty:
            return []
        variant, importance = _select_variant(importance, ("v3", "v2", "v4", "v1"))
        by_label = importance[importance["label"] != ALL_LABELS]
        importance = importance if by_label.empty else by_label
        subtitle = f"{format_term(variant)}, over the rows in which each label was explained. "
        subtitle += "" if variant == "v3" else "Labels that were explained together share their relevance. "
    text = (
        "How far each attribute moves the model's score for each label, on average and in either direction. "
        "Darker cells matter more. The figure does not show whether a high value speaks for a label or against it."
    )
    figure = _draw_overview(run, importance, subtitle)
    return [Section("All labels side by side", text, figures=[figure], topic=Topic.RELIANCE)]


def _draw_overview(run: Run, importance: pd.DataFrame, subtitle: str) -> Path:
    by_label = importance.groupby("label", sort=False).agg({"rows": "first", "mean_absolute": "sum"})
    shown_labels = by_label.nlargest(_MAX_LABELS, ["rows", "mean_absolute"]).index
    labels = by_label.index[by_label.index.isin(shown_labels)]
    shown = importance[importance["label"].isin(labels)]
    values = shown.pivot(index="label", columns="attribute", values="mean_absolute").loc[labels]
    attributes = values.max().nlargest(_MAX_ATTRIBUTES).index
    attributes = values[attributes].idxmax().map(labels.get_loc).sort_values(kind="stable").index
    subtitle += f"The {len(attributes)} strongest of " if len(attributes) < values.shape[1] else "All "
    subtitle += format_count(values.shape[1], "attribute")
    subtitle += f", for {len(labels)} of {len(by_label):,} labels." if len(labels) < len(by_label) else "."
    axes = plot_matrix(
        values[attributes].T,
        rows="Attribute",
        columns="Label",
        measure="Mean |relevance|",
        signed=False,
        title="Importance by label and attribute",
        subtitle=subtitle,
    )
    return save_figure(axes, run, "importance")


def _build_account_sections(run: Run) -> list[Section]:
    results = run.record["results"]
    shares = [results.get(f"{name}_share", 0) for name in ("attributed", "absorbed", "lost")]
    if not sum(shares):
        return []
    residual = format_percent(results.get("residual_share", 0))
    if examples.has_references(run):
        record = run.record["lrp"]
        source = "the training data" if record["reference_source"] == "training" else "the data that was first given"
        text = (
            f"Each row is compared with {format_count(record['references'], 'reference row')}: synthetic rows that "
            f"summarise {source}. The base value is the model's mean score for them. The base value and the relevance "
            f"are computed apart, and together they miss the model's score by {residual}."
        )
    else:
        parts = "pixels" if run.record.get("kind") == "image" else "attributes"
        attributed, absorbed, lost = (format_percent(share / sum(shares)) for share in shares)
        text = (
            f"Each explained output is split three ways. By size, {attributed} went to the {parts}; {absorbed} was "
            f"absorbed by the network's biases, which are constants inside it; and {lost} was lost to the rule. "
            f"The parts can have opposite signs, so the {parts} alone may add up to more than the output. Each part "
            f"is computed on its own, and together they miss the output by {residual}."
        )
    return [Section("Where the output went", f"{text} conservation.csv has the account of every {get_row_noun(run)}.")]
