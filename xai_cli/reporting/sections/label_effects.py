"""The figures of each label of a table: ranking and beeswarm, dependence, rank stability and cohorts."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from xai_cli.reporting.figure_settings import get_display_name
from xai_cli.reporting.formatting import format_count, format_percent, join_phrases, quote_name
from xai_cli.reporting.run_files import load_table
from xai_cli.reporting.section import Section, Topic
from xai_cli.reporting.sections.model_score import list_chance_labels
from xai_cli.storage.files import sanitize_filename
from xai_cli.storage.run_directory import Run
from xai_cli.storage.schemas import relevance as schemas
lazy from xai_cli.reporting.figure_files import save_figure
lazy from xai_cli.reporting.parallel import run_drawing_tasks
lazy from xai_cli.reporting.plots.attributes import draw_label_summary, draw_rank_stability
lazy from xai_cli.reporting.plots.dependence import draw_dependence_grid
lazy from xai_cli.reporting.plots.grids import plot_matrix

_MAX_DESCRIBED_LABELS = 3
_MAX_NAMED_ATTRIBUTES = 3
_MIN_NAMED_FRACTION = 0.25  # of the top attribute's importance
_DEPENDENCE_PANELS = 3
_COHORT_ATTRIBUTES = 10
_MAX_DRAWN_COHORTS = 16
_MIN_ROWS = 2


def list_findings(run: Run) -> list[str]:
    """Return the top attributes of the first drawn labels that are above chance."""
    if (ranking := load_table(run, schemas.RANKING.path)).empty:
        return []
    drawn = list(load_table(run, schemas.EFFECTS.path)["label"].unique())
    chance_labels = set(list_chance_labels(run))
    labels = [label for label in drawn if label not in chance_labels] or drawn
    sentences = []
    for label in labels[:_MAX_DESCRIBED_LABELS]:
        importance = ranking[ranking["label"] == label].set_index("attribute")["mean_absolute"]
        if importance.sum() > 0:
            top = importance[importance >= _MIN_NAMED_FRACTION * importance.max()].nlargest(_MAX_NAMED_ATTRIBUTES)
            share = format_percent(top.sum() / importance.sum())
            names = join_phrases(map(quote_name, top.index))
            sentences.append(f"For {quote_name(label)}, the model relied most on {names} ({share} of all relevance).")
    if not sentences:
        return ["No attribute received any relevance."]
    return [*sentences[:-1], f"{sentences[-1]} Relevance is averaged over {_describe_rows(run, ranking)}."]


def _describe_rows(run: Run, ranking: pd.DataFrame) -> str:
    row_count = ranking["rows"].iloc[0]
    if run.record["lrp"].get("summary_is_held_out"):
        return format_count(row_count, "held-out row")
    return f"{format_count(row_count, 'row')}, which the model may have been trained on"


def build_sections(run: Run) -> list[Section]:
    ranking = load_table(run, schemas.RANKING.path)
    if ranking.empty or ranking["rows"].iloc[0] < _MIN_ROWS:
        return []
    effects = load_table(run, schemas.EFFECTS.path)
    stability = load_table(run, schemas.RANK_STABILITY.path)
    cohorts = load_table(run, schemas.COHORT_RANKING.path)
    chance_labels = set(list_chance_labels(run))
    names = []
    tasks = []
    for number, (label, label_effects) in enumerate(effects.groupby("label", sort=False), 1):
        name = get_display_name(label) + (" (not clearly above chance)" if label in chance_labels else "")
        stem = f"label-{number}-{sanitize_filename(str(label), 30)}"
        tables = (table if table.empty else table[table["label"] == label] for table in (ranking, stability, cohorts))
        names.append(name)
        tasks.append(partial(_save_figures, run, stem, name, _describe_rows(run, ranking), label_effects, *tables))
    groups = dict(zip(names, run_drawing_tasks(tasks), strict=True))
    paragraphs = [
        "Relevance is how far a row's value moves the model's score for a label, compared with typical rows. "
        "The bars rank the attributes by its mean size. Beside them each dot is one row: dots on the right speak for "
        "the label, and their colour shows whether the value was high or low. The next figure shows which values of "
        "the top attributes raise the score and which lower it.",
        "These figures describe the model. They do not show that changing a value would change the outcome, and "
        "attributes that go together can stand in for one another.",
    ]
    if not stability.empty:
        paragraphs.append("A rank that varies widely between models trained on the same data should not be reported.")
    if len(groups) < (label_count := ranking["label"].nunique()):
        paragraphs.append(
            f"The {len(groups)} commonest of {label_count:,} labels are drawn; lrp.labels chooses others. "
            "ranking.csv has them all."
        )
    return [Section("What matters for each label", "\n\n".join(paragraphs), figure_groups=groups, topic=Topic.RELIANCE)]


def _save_figures(run: Run, stem: str, name: str, rows_text: str, *tables: pd.DataFrame) -> list[Path]:
    return [save_figure(figure, run, f"{stem}-{kind}") for kind, figure in _draw_figures(name, rows_text, *tables)]


def _draw_figures(
    name: str,
    rows_text: str,
    effects: pd.DataFrame,
    ranking: pd.DataFrame,
    stability: pd.DataFrame,
    cohorts: pd.DataFrame,
) -> Iterator[tuple[str, Figure | Axes]]:
    relevance, values = _unstack_effects(effects)
    subtitle = f"Over {rows_text}."
    title = f"{name}: what the model relies on"
    yield "summary", draw_label_summary(ranking, relevance, values, title=title, subtitle=subtitle)
    top = list(relevance.columns[:_DEPENDENCE_PANELS])
    title = f"{name}: the effect of each value"
    yield "dependence", draw_dependence_grid(relevance[top], values, title=title)
    if not stability.empty:
        ranks = stability.pivot(index="model", columns="attribute", values="rank")[relevance.columns]
        kinds = stability["model"].drop_duplicates().str.split().str[0].value_counts(sort=False)
        nouns = {"member": "ensemble member", "fold": "fold"}
        subtitle = f"In {join_phrases(format_count(count, nouns[kind]) for kind, count in kinds.items())}."
        yield "stability", draw_rank_stability(ranks, title=f"{name}: how stable each rank is", subtitle=subtitle)
    if not cohorts.empty:
        yield "cohorts", _draw_cohorts(name, cohorts, list(relevance.columns[:_COHORT_ATTRIBUTES]))


def _unstack_effects(effects: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the relevance and the original values (rows, attributes), with the attributes in rank order."""
    relevance = {}
    values = {}
    for attribute, cells in effects.groupby("attribute", sort=False):
        cells = cells.reset_index(drop=True)
        relevance[attribute] = cells["relevance"]
        categories = cells["category"].replace("", None)
        values[attribute] = categories.astype("category") if categories.notna().any() else cells["value"]
    return pd.DataFrame(relevance), pd.DataFrame(values)


def _draw_cohorts(name: str, cohorts: pd.DataFrame, attributes: list[str]) -> Axes:
    headings = [
        f"{get_display_name(column)}: {get_display_name(value)} (n = {row_count:,})"
        for column, value, row_count in zip(cohorts["column"], cohorts["value"], cohorts["rows"], strict=True)
    ]
    cohorts = cohorts.assign(cohort=headings)
    sizes = cohorts.groupby("cohort", sort=False)["rows"].first()
    shown = sizes.index[sizes.index.isin(sizes.nlargest(_MAX_DRAWN_COHORTS).index)]
    matrix = cohorts.pivot_table("mean_absolute", "attribute", "cohort").loc[attributes, shown]
    subtitle = f"The {len(shown)} largest of {len(sizes)} groups. " * (len(shown) < len(sizes))
    return plot_matrix(
        matrix,
        measure="Mean |relevance|",
        signed=False,
        title=f"{name}: importance in each group",
        subtitle=f"{subtitle}cohort_ranking.csv has the intervals.",
    )
