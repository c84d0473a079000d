"""Rows of small images with headings, captions and colour keys."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np
from matplotlib.axes import Axes
from matplotlib.image import AxesImage
from matplotlib.patches import Rectangle
from PIL import Image

from xai_cli.reporting.plots.figure import (
    CHARACTER_WIDTH,
    FONT_SIZE,
    LINE_HEIGHT,
    PAGE_WIDTH,
    SMALL_FONT_SIZE,
    create_titled_figure,
    format_name,
    resolve_axes,
    use_figure_style,
)
from xai_cli.reporting.plots.palette import TEXT_COLOUR, Colour

TILE_PIXELS = 320  # the side of a tile of about an inch, at 300 dpi
_MAX_TILE_SIDE = 1.25
_GAP = 0.05
_SWATCH_WIDTH = 0.14
_BOLD_WIDTH_RATIO = 1.12
_SMALL_CHARACTER_WIDTH = CHARACTER_WIDTH * SMALL_FONT_SIZE / FONT_SIZE
_SMALL_LINE_HEIGHT = LINE_HEIGHT * SMALL_FONT_SIZE / FONT_SIZE
type ColourKey = Sequence[tuple[Colour, str]]


@dataclass(frozen=True)
class ImageRow:
    """One row of `plot_image_rows`.

    Attributes:
        heading: Lines to the left of the images. The first is bold.
        tiles: Each image with the lines of its caption. None leaves a gap.
        key: What the colours mean, listed under the heading.
    """

    heading: Sequence[str]
    tiles: Sequence[tuple[Image.Image | None, Sequence[str]]]
    key: ColourKey = ()


@dataclass(frozen=True)
class _RowLayout:
    """The widths, in inches, that all rows share."""

    heading_width: float
    tile_side: float

    def format_heading(self, row: ImageRow) -> list[tuple[str, Colour | None]]:
        """Return the wrapped texts left of `row`, each with its swatch colour, if any."""
        line_length = int((self.heading_width - _SWATCH_WIDTH) / _SMALL_CHARACTER_WIDTH)
        entries = [*((None, line) for line in row.heading), *row.key]
        return [(format_name(line, line_length), colour) for colour, line in entries]

    def format_caption(self, lines: Sequence[str], width_ratio: float = 1.0) -> str:
        line_length = max(8, int(self.tile_side / _SMALL_CHARACTER_WIDTH / width_ratio))
        return "\n".join(format_name(line, line_length) for line in lines)

    def locate_tile(self, index: int) -> float:
        """Return the distance from the end of the heading to the centre of the tile `index`."""
        return index * (self.tile_side + _GAP) + self.tile_side / 2

    def measure_images(self, row: ImageRow) -> float:
        """Return the height of the tallest image in `row`."""
        return self.tile_side * max((image.height / max(image.size) for image, _ in row.tiles if image), default=0)

    def measure_row(self, row: ImageRow) -> float:
        heading_lines = sum(text.count("\n") + 1 for text, _ in self.format_heading(row))
        caption_lines = max((len(self.format_caption(lines).splitlines()) for _, lines in row.tiles), default=0)
        tile_height = self.measure_images(row) + caption_lines * _SMALL_LINE_HEIGHT + _GAP * bool(caption_lines)
        return max(tile_height, heading_lines * _SMALL_LINE_HEIGHT + _GAP) + _GAP


def resize_to_tile(image: Image.Image, side: int = TILE_PIXELS) -> Image.Image:
    """Return `image` resized so that its longer side has `side` pixels."""
    scale = side / max(image.size)
    size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    return image.resize(size, Image.Resampling.BICUBIC)


@use_figure_style()
def plot_image_rows(
    rows: Sequence[ImageRow],
    *,
    column_names: Sequence[str] = (),
    rows_across: int = 1,
    title: str = "",
    subtitle: str = "",
    ax: Axes | None = None,
) -> Axes:
    """Draw rows of images at their own aspect ratios.

    Args:
        rows: The rows, from top to bottom.
        column_names: Bold headings above the first row's images.
        rows_across: How many rows stand side by side.

    Example:
        plot_image_rows([ImageRow(["Concept 1"], [(crop, ["pneumonia"]) for crop in crops])])
    """
    tile_count = max(1, *(len(row.tiles) for row in rows))
    longest = max((len(line) for row in rows for line in (*row.heading, *(text for _, text in row.key))), default=0)
    heading_width = (
        min(longest * CHARACTER_WIDTH + 2 * _SWATCH_WIDTH, 1.35 if rows_across == 1 else 1.1) if longest else 0
    )
    tile_step = ((PAGE_WIDTH - 2 * _GAP) / rows_across - heading_width - _GAP) / tile_count
    layout = _RowLayout(heading_width, min(_MAX_TILE_SIDE, tile_step - _GAP))
    row_width = heading_width + tile_count * (layout.tile_side + _GAP) + _GAP
    bands = list(batched(rows, rows_across, strict=False))
    band_heights = [max(map(layout.measure_row, band)) for band in bands]
    width = max(3.6, len(bands[0]) * row_width + 2 * _GAP)
    headers = [layout.format_caption([name], _BOLD_WIDTH_RATIO) for name in column_names]
    top = _GAP + _SMALL_LINE_HEIGHT * max((len(header.splitlines()) for header in headers), default=0)
    height = top + sum(band_heights)
    if ax is None:
        figure, body_fraction = create_titled_figure(title, subtitle, (width, height))
        axes = figure.add_axes((0, 0, 1, body_fraction))
    else:
        axes = resolve_axes(ax, title, subtitle, (width, height))
    axes.set(xlim=(0, width), ylim=(height, 0), aspect="equal", autoscale_on=False)
    axes.set_axis_off()
    for index, header in enumerate(headers):
        centre = _GAP + heading_width + layout.locate_tile(index)
        axes.text(centre, top - 0.02, header, size=SMALL_FONT_SIZE, weight="bold", ha="center", va="bottom")
    for band, band_height in zip(bands, band_heights, strict=True):
        for index, row in enumerate(band):
            _draw_heading(axes, layout, row, _GAP + index * row_width, top)
            _draw_tiles(axes, layout, row, _GAP + index * row_width + heading_width, top)
        top += band_height
    return axes


def _draw_heading(axes: Axes, layout: _RowLayout, row: ImageRow, left: float, top: float) -> None:
    for index, (text, colour) in enumerate(layout.format_heading(row)):
        if colour:
            axes.plot(left + 0.05, top + 0.045, "s", color=np.divide(colour, 255), markersize=5.5)
        weight = "bold" if index == 0 and row.heading else "normal"
        axes.text(left + _SWATCH_WIDTH * bool(colour), top, text, size=SMALL_FONT_SIZE, weight=weight, va="top")
        top += (text.count("\n") + 1) * _SMALL_LINE_HEIGHT + 0.02 * (index == 0)


def _draw_tiles(axes: Axes, layout: _RowLayout, row: ImageRow, left: float, top: float) -> None:
    caption_top = top + layout.measure_images(row) + 0.03
    for index, (image, caption) in enumerate(row.tiles):
        centre = left + layout.locate_tile(index)
        if image is not None:
            width, height = np.array(image.size) * layout.tile_side / max(image.size)
            extent = (centre - width / 2, centre + width / 2, top + height, top)
            tile = AxesImage(axes, interpolation="bilinear", extent=extent, origin="upper")
            tile.set_data(np.asarray(image.convert("RGBA")))
            axes.add_image(tile)
            # Without a frame, a white border or padding would merge with the page.
            frame = Rectangle((extent[0], top), width, height, fill=False, edgecolor=TEXT_COLOUR, linewidth=0.4)
            axes.add_artist(frame)
        if caption:
            axes.text(centre, caption_top, layout.format_caption(caption), size=SMALL_FONT_SIZE, ha="center", va="top")
