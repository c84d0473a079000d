"""The report of `remove-concepts`."""

from pathlib import Path

import numpy as np
import pandas as pd

from xai_cli.reporting.figure_settings import get_display_name
from xai_cli.reporting.formatting import capitalize_first, format_count, format_percent, join_phrases, quote_name
from xai_cli.reporting.run_files import ALL_LABELS, load_table
from xai_cli.reporting.section import Section, Topic
from xai_cli.storage.run_directory import Run
lazy from xai_cli.reporting.figure_files import save_figure
lazy from xai_cli.reporting.plots.figure import add_legend, create_figure, measure_rows, set_labels, set_row_names
lazy from xai_cli.reporting.plots.palette import MUTED_COLOUR, PRIMARY_COLOUR

_MAX_LISTED_GROUPS = 3
_MAX_DRAWN_GROUPS = 20


def list_findings(run: Run) -> list[str]:
    removed = run.record["concepts"]["removed"]
    names = join_phrases(f"concept {number}" + (f" ({name})" if name else "") for number, name in removed.items())
    opening = f"{capitalize_first(names)} {'was' if len(removed) == 1 else 'were'} removed."
    table = load_table(run, "removal.csv")
    if table.empty:
        return [f"{opening} No held-out image has a label, so the effect on accuracy is not measured."]
    overall = table.iloc[0]
    findings = [
        f"{opening} On {format_count(overall.rows, 'held-out image')}, accuracy went {_format_change(overall)}. If "
        "these images share the shortcut, the earlier figure was inflated by it, and a fall is to be expected."
    ]
    groups = _select_groups(table).sort_values("before", kind="stable")
    phrases = [
        f"{quote_name(row['class'])} {row.concept} the concept, {_format_change(row)} on "
        f"{format_count(row.rows, 'image')} ({'a clear rise' if row.significant else 'no clear rise'})"
        for _, row in groups[:_MAX_LISTED_GROUPS].iterrows()
    ]
    if phrases:
        findings.append(f"The groups in which the earlier model did worst: {'; '.join(phrases)}.")
    return [*findings, "Run extract-concepts on the corrected model to see what it relies on now."]


def build_sections(run: Run) -> list[Section]:
    table = load_table(run, "removal.csv")
    text = (
        "A shortcut shows in the images that contradict it: those of its class that lack it, and those of other "
        "classes that have it. Whether an image has the concept is judged by the network, with a threshold chosen on "
        "training images. The table gives each change with its 95% interval; small groups give wide ones."
    )
    figures = [] if table.empty else [_save_accuracy_figure(run, table)]
    return [Section("Accuracy before and after", text, ["removal.csv"], figures, topic=Topic.PERFORMANCE)]


def _select_groups(table: pd.DataFrame) -> pd.DataFrame:
    return table[(table["class"] != ALL_LABELS) & (table["concept"] != ALL_LABELS)]


def _format_change(row: pd.Series) -> str:
    return f"from {format_percent(row.before)} to {format_percent(row.after)}"


def _save_accuracy_figure(run: Run, table: pd.DataFrame) -> Path:
    groups = _select_groups(table)
    rows = pd.concat([table[:1], groups.loc[groups["change"].abs().nlargest(_MAX_DRAWN_GROUPS).index.sort_values()]])
    names = [f"{get_display_name(row['class'])}, {row.concept} the concept ({row.rows})" for _, row in rows.iterrows()]
    names[0] = f"All images ({rows['rows'].iloc[0]})"
    subtitle = "Held-out images; their number is in brackets."
    if len(groups) > _MAX_DRAWN_GROUPS:
        subtitle += f" The {_MAX_DRAWN_GROUPS} groups of {len(groups)} that changed most."
    size = (5.6, 1.1 + measure_rows(names))
    figure, (axes,) = create_figure(1, 1, title="Accuracy before and after the removal", subtitle=subtitle, size=size)
    positions = np.arange(len(rows))
    before, after = (100 * rows[["before", "after"]].to_numpy()).T
    axes.hlines(positions, before, after, color=MUTED_COLOUR, linewidth=1)
    handles = [
        *axes.plot(before, positions, "o", color=MUTED_COLOUR, markerfacecolor="white", markersize=7),
        *axes.plot(after, positions, "o", color=PRIMARY_COLOUR, markersize=4.5),
    ]
    axes.set_xlim(-3, 103)
    axes.grid(True, axis="x")
    set_row_names(axes, names)
    set_labels(axes, "Accuracy (%)")
    add_legend(figure, handles, ["Before", "After"])
    return save_figure(figure, run, "removal")
