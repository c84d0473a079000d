"""A sweep's figure: each setting's mean result, with its spread over the seeds."""

import numpy as np

from xai_cli.reporting.figure_files import save_figure
from xai_cli.reporting.formatting import capitalize_first, format_term
from xai_cli.reporting.plots.figure import PAGE_WIDTH, create_figure, measure_rows, set_labels, set_row_names
from xai_cli.reporting.plots.palette import PRIMARY_COLOUR
from xai_cli.reporting.run_files import load_table
from xai_cli.storage.run_directory import Run

_MAX_RESULTS = 4
_MAX_SETTINGS = 40


def draw_figures(run: Run) -> None:
    """Write `figures/sweep.png` from `summary.csv`, if that has any result."""
    summary = load_table(run, "summary.csv")
    results = [name.removesuffix("_mean") for name in summary if name.endswith("_mean")][:_MAX_RESULTS]
    if not results:
        return
    keys = list(summary.columns[: summary.columns.get_loc("seeds")])
    shown = summary.head(_MAX_SETTINGS)
    names = [", ".join(map(str, values)) or "all seeds" for values in shown[keys].to_numpy()]
    subtitle = f"The first {len(shown)} of {len(summary)} settings." if len(summary) > len(shown) else ""
    size = (min(PAGE_WIDTH, 2.4 + 2 * len(results)), 0.8 + max(0.8, measure_rows(names)))
    title = "Mean and standard deviation over the seeds" if shown["seeds"].max() > 1 else "Results of one seed"
    figure, panels = create_figure(1, len(results), title=title, subtitle=subtitle, size=size)
    for index, (axes, result) in enumerate(zip(panels, results, strict=True)):
        deviations = shown[f"{result}_std"].fillna(0)
        axes.errorbar(shown[f"{result}_mean"], np.arange(len(shown)), xerr=deviations, fmt="o", color=PRIMARY_COLOUR)
        set_row_names(axes, [""] * len(names) if index else names)
        axes.locator_params(axis="x", nbins=3)
        axes.grid(True)
        set_labels(axes, capitalize_first(format_term(result)), "" if index else ", ".join(keys))
    save_figure(figure, run, "sweep")
