"""Every figure as a function. docs/figures.md shows them.

Each function draws on `ax` if that is given, and otherwise on a new pyplot figure at print size. It returns the Axes,
or the Figure if there are several panels.

Example:
    >>> from xai_cli import explain, plots
    >>> explanation = explain(model, frame, variant="v3", labels=["sepsis"], label_names=label_names)
    >>> plots.save_figure(plots.plot_beeswarm(explanation, label="sepsis"), "sepsis.pdf")
"""

from collections.abc import Callable, Generator, Mapping
from contextlib import contextmanager
from functools import wraps
from os import PathLike
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
lazy from matplotlib import pyplot

from xai_cli.plots import images, tables
from xai_cli.reporting.figure_files import write_figure
from xai_cli.reporting.figure_settings import FigureSettings, use_figure_settings
from xai_cli.reporting.plots import curves, grids, image_rows, intervals, performance
from xai_cli.reporting.plots.figure import get_root_figure


def _wrap_with_pyplot[**Parameters, Drawing: Axes | Figure](
    plot: Callable[Parameters, Drawing],
) -> Callable[Parameters, Drawing]:
    """Return `plot` with its new figure registered in pyplot, so that notebooks and `pyplot.show` display it."""

    @wraps(plot)
    def plot_with_pyplot(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Drawing:
        drawing = plot(*args, **kwargs)
        if kwargs.get("ax") is None:
            pyplot.figure(get_root_figure(drawing))
        return drawing

    return plot_with_pyplot


plot_ranking = _wrap_with_pyplot(tables.plot_ranking)
plot_beeswarm = _wrap_with_pyplot(tables.plot_beeswarm)
plot_summary = _wrap_with_pyplot(tables.plot_summary)
plot_dependence = _wrap_with_pyplot(tables.plot_dependence)
plot_waterfall = _wrap_with_pyplot(tables.plot_waterfall)
plot_ranked_grid = _wrap_with_pyplot(tables.plot_ranked_grid)
plot_rank_stability = _wrap_with_pyplot(tables.plot_rank_stability)
plot_image_grid = _wrap_with_pyplot(images.plot_image_grid)
plot_concept_maps = _wrap_with_pyplot(images.plot_concept_maps)
plot_roc_curves = _wrap_with_pyplot(performance.plot_roc_curves)
plot_calibration = _wrap_with_pyplot(performance.plot_calibration)
plot_cohorts = _wrap_with_pyplot(performance.plot_cohorts)
plot_perturbation = _wrap_with_pyplot(curves.plot_perturbation)
plot_curves = _wrap_with_pyplot(curves.plot_curves)
plot_intervals = _wrap_with_pyplot(intervals.plot_intervals)
plot_matrix = _wrap_with_pyplot(grids.plot_matrix)
plot_image_rows = _wrap_with_pyplot(image_rows.plot_image_rows)
ImageRow = image_rows.ImageRow


def save_figure(drawing: Figure | Axes, path: str | PathLike[str], *, dpi: int = 300) -> None:
    """Write a figure as RGB PNG, as SVG with editable text, or as PDF with TrueType fonts, by the suffix of `path`."""
    write_figure(drawing, Path(path), dpi)


@contextmanager
def use_display_names(names: Mapping[str, str]) -> Generator[None]:
    """In this block, figures show `names[name]` for an attribute, label or class, as `data.display_names` does."""
    with use_figure_settings(FigureSettings(display_names={str(name): text for name, text in names.items()})):
        yield
