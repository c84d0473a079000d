"""Figures 5 to 14 of the LRP paper, and its Table II as a bar chart."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from xai_cli.reporting.figure_files import save_figure
from xai_cli.reporting.formatting import format_term
from xai_cli.reporting.plots.curves import draw_curve, plot_perturbation
from xai_cli.reporting.plots.figure import PAGE_WIDTH, add_legend, create_figure, set_labels
from xai_cli.reporting.plots.grids import draw_ranked_grid
from xai_cli.reporting.plots.palette import get_line_style
from xai_cli.reporting.run_files import ALL_LABELS, load_table
from xai_cli.storage.run_directory import Run

_RECIPE_TITLES = {"paper": "The paper's settings", "default": "The defaults"}
_PERTURBATION_FIGURES = {5: "v1", 6: "v2", 7: "v4"}
_CONTINUITY_BARS = {
    "published": ("Published", "random"),
    "paper_settings": (_RECIPE_TITLES["paper"], "v1"),
    "defaults": (_RECIPE_TITLES["default"], "v2"),
}


def draw_figures(run: Run) -> None:
    """Write a figure for each table that the reproduction has."""
    if len(curves := load_table(run, "tables/figures-5-to-7.csv")):
        for number, variant in _PERTURBATION_FIGURES.items():
            shown = curves[curves["ranking"].isin([variant, "random"])]
            save_figure(_plot_hamming_loss(shown, number, variant), run, f"figure-{number}")
    if len(curves := load_table(run, "tables/figure-8.csv")):
        title = "Figure 8. V3 for the third label of emotions, scored on that label"
        curves = curves.assign(recipe=curves["recipe"].map(_RECIPE_TITLES))
        save_figure(plot_perturbation(curves, by="recipe", title=title), run, "figure-8")
    if len(thresholds := load_table(run, "tables/figure-9.csv")):
        save_figure(_plot_thresholds(thresholds), run, "figure-9")
    if len(continuity := load_table(run, "tables/table-2.csv")):
        save_figure(_plot_continuity(continuity), run, "table-2")
    if len(explanations := load_table(run, "tables/figures-10-to-14.csv")):
        for number, explanation in explanations.groupby("figure"):
            save_figure(_plot_explanation(explanation, int(number)), run, f"figure-{int(number)}")


def _plot_explanation(explanation: pd.DataFrame, number: int) -> Axes:
    first = explanation.iloc[0]
    title = (
        f"Figure {number}. {format_term(first['variant'])} with the paper's settings, "
        f"for patient {first['patient']} of the myocardial stand-in"
    )
    labels = "all labels" if first["label"] == ALL_LABELS else first["label"].replace("|", " and ")
    return draw_ranked_grid(explanation, title=title, subtitle=f"Explains {labels}.")


def _plot_hamming_loss(curves: pd.DataFrame, number: int, variant: str) -> Figure:
    dataset_names = list(curves["data"].unique())
    title = f"Figure {number}. Hamming loss as the top attributes of {format_term(variant)} are replaced"
    size = (min(PAGE_WIDTH, 1.6 + 2 * len(dataset_names)), 3.9)
    figure, panels = create_figure(len(_RECIPE_TITLES), len(dataset_names), title=title, size=size)
    lines = {}
    for row, (recipe, recipe_title) in enumerate(_RECIPE_TITLES.items()):
        for column, name in enumerate(dataset_names):
            axes = panels[row * len(dataset_names) + column]
            shown = curves[(curves["data"] == name) & (curves["recipe"] == recipe)]
            for ranking, points in shown.groupby("ranking", sort=False):
                lines[format_term(ranking)] = draw_curve(axes, points, "k", "hamming_loss", get_line_style(ranking))
            set_labels(axes, "Attributes", "" if column else f"{recipe_title}: loss", name)
    add_legend(figure, list(lines.values()), list(lines))
    return figure


def _plot_thresholds(table: pd.DataFrame) -> Figure:
    title = "Figure 9. QE of V2 on emotions: mean and standard deviation over the seeds"
    figure, panels = create_figure(1, len(_RECIPE_TITLES), title=title, size=(PAGE_WIDTH, 2.6))
    table = table.assign(qe=table["qe_mean"]).eval("qe_low = qe - qe_std").eval("qe_high = qe + qe_std")
    for axes, (recipe, recipe_title) in zip(panels, _RECIPE_TITLES.items(), strict=True):
        draw_curve(axes, table[table["recipe"] == recipe], "threshold", "qe", get_line_style("v2"))
        axes.set_xticks([-1, -0.5, 0, 0.5, 1])
        set_labels(axes, "Threshold ξ", "QE (lower is more continuous)", recipe_title)
    return figure


def _plot_continuity(table: pd.DataFrame) -> Figure:
    groups = list(table.groupby("data", sort=False))
    size = (min(PAGE_WIDTH, 2.6 + 2 * len(groups)), 2.6)
    figure, panels = create_figure(1, len(groups), title="Table II. QE, where lower is more continuous", size=size)
    handles = {}
    for axes, (name, rows) in zip(panels, groups, strict=True):
        positions = np.arange(len(rows))
        for index, (column, (bar_title, style_name)) in enumerate(_CONTINUITY_BARS.items()):
            values = rows.get(f"{column}_mean", rows["published"])
            colour = get_line_style(style_name)["color"]
            bars = axes.bar(positions + (index - 1) * 0.27, values, 0.25, yerr=rows.get(f"{column}_std"), color=colour)
            handles[bar_title] = bars.patches[0]
        axes.set_xticks(positions, rows["variant"])
        set_labels(axes, "Variant", "QE" if axes is panels[0] else "", str(name))
    add_legend(figure, list(handles.values()), list(handles))
    return figure
