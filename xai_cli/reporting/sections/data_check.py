"""The report of whether the labels can be predicted from colour, size, format, brightness, border or a cohort."""

from typing import Any

import pandas as pd

from xai_cli.reporting.formatting import format_percent, join_phrases, quote_name
from xai_cli.reporting.run_files import load_table
from xai_cli.reporting.section import Section, Topic
from xai_cli.storage.run_directory import Run
from xai_cli.storage.schemas.data import DATA_CHECK
lazy from xai_cli.reporting.figure_files import save_figure
lazy from xai_cli.reporting.plots.intervals import plot_intervals

_MAX_DESCRIBED_ROWS = 6
_MAX_PLOTTED_ROWS = 15
# What the images of a label are, if the statistic is lower and if it is higher.
_COMPARISONS = {
    "red": ("are greener or bluer", "are redder"),
    "blue": ("are less blue or yellower", "are bluer"),
    "chroma": ("are greyer", "are more strongly coloured"),
    "width": ("are narrower", "are wider"),
    "height": ("are shorter", "are taller"),
    "aspect_ratio": ("are narrower for their height", "are wider for their height"),
    "luminance": ("are darker", "are brighter"),
    "contrast": ("have less contrast", "have more contrast"),
    "edge_variation": ("have a more uniform border", "have a less uniform border"),
    **{
        f"{side}_edge": (f"are darker along the {side} edge", f"are brighter along the {side} edge")
        for side in ("top", "right", "bottom", "left")
    },
}


def _select_rows(frame: pd.DataFrame, column: str = "flagged") -> pd.DataFrame:
    """Return the rows in which the boolean `column` is true, the strongest first."""
    if frame.empty:
        return frame
    return frame[frame[column].astype(str).str.lower() == "true"].sort_values("auroc", ascending=False)


def _name_property(row: Any) -> str:
    if row.property == "cohort":
        return quote_name(row.column)
    return "file format" if row.property == "format" else row.property


def _format_shares(row: Any) -> str:
    return f"{format_percent(row.mean_present)} of cases, against {format_percent(row.mean_absent)} of the others"


def _describe_difference(row: Any) -> str:
    if row.statistic in _COMPARISONS:
        difference = _COMPARISONS[row.statistic][row.direction == "higher"]
    else:
        difference = f"are {row.statistic} in {_format_shares(row)}"
    return f"images {difference} (AUROC {row.auroc:.2f}, {row.low:.2f} to {row.high:.2f})"


def _describe_row(row: Any) -> str:
    label = quote_name(row.label)
    if row.property == "cohort":
        return (
            f"{label} goes with {quote_name(row.column)}: it is {quote_name(row.statistic)} in {_format_shares(row)}."
        )
    return f"{label} can be told from {_name_property(row)} alone: its {_describe_difference(row)}."


def describe_data_check(frame: pd.DataFrame) -> list[str]:
    """Return a sentence for each of the strongest flagged rows of `data_check.csv`, or one that says there is none."""
    if frame.empty:
        return []
    flagged = _select_rows(frame)
    if flagged.empty:
        properties = join_phrases(dict.fromkeys(map(_name_property, frame.itertuples())), max_count=10)
        sentences = [f"No label showed a strong link with any of {properties} in these {frame['rows'].max():,} images."]
        for row in _select_rows(frame, "significant").head(1).itertuples():
            sentences.append(
                f"The strongest link is moderate, and may be a true sign of the label: {quote_name(row.label)} "
                f"{_describe_difference(row)}."
            )
        return [*sentences, "This check cannot see a small mark, such as lettering, a tube or a ruler."]
    sentences = list(map(_describe_row, flagged.head(_MAX_DESCRIBED_ROWS).itertuples()))
    if len(flagged) > _MAX_DESCRIBED_ROWS:
        sentences.append(f"There are {len(flagged) - _MAX_DESCRIBED_ROWS:,} weaker links too.")
    return sentences


def list_findings(run: Run) -> list[str]:
    """Return a warning for the opening of the report if any row is flagged."""
    flagged = _select_rows(load_table(run, DATA_CHECK.path))
    if flagged.empty:
        return []
    others = f" The data check found {len(flagged):,} such links in all." if len(flagged) > 1 else ""
    return [f"{_describe_row(next(flagged.itertuples()))} A model can use this in place of the finding itself.{others}"]


def build_sections(run: Run) -> list[Section]:
    """Return the data check's section, or none for a run without one."""
    frame = load_table(run, DATA_CHECK.path)
    if frame.empty:
        return []
    flagged = _select_rows(frame).head(_MAX_PLOTTED_ROWS)
    paragraphs = [
        "Each label was compared with simple properties of the whole image, without any model. If one of them "
        "predicts a label, the images of that label may come from another source, device or view.",
        " ".join(describe_data_check(frame)),
    ]
    figures = []
    if not flagged.empty:
        paragraphs.append("Look at images with and without the label, and decide whether this is a true sign of it.")
        axes = plot_intervals(
            [f"{quote_name(row.label)} from {_name_property(row)}" for row in flagged.itertuples()],
            flagged[["auroc", "low", "high"]],
            measure="AUROC of the property alone",
            reference=0.5,
            title="Labels that can be told without looking at the anatomy",
        )
        figures.append(save_figure(axes, run, "data-check"))
    return [Section("Data check", "\n\n".join(paragraphs), [DATA_CHECK.path], figures, topic=Topic.DATA)]
