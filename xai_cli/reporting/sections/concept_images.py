"""Concepts shown on images."""

from collections.abc import Mapping, Sequence
from itertools import batched
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageFilter, ImageOps

from xai_cli.reporting.figure_files import save_figure
from xai_cli.reporting.figure_settings import get_display_name
from xai_cli.reporting.formatting import capitalize_first, format_label_set, format_term
from xai_cli.reporting.plots.image_rows import ColourKey, ImageRow, plot_image_rows, resize_to_tile
from xai_cli.reporting.plots.overlays import draw_concept_overlay, draw_relevance_overlay
from xai_cli.reporting.plots.palette import Colour, get_concept_colour
from xai_cli.reporting.run_files import load_array, load_table
from xai_cli.reporting.sections.concept_findings import MethodTables
from xai_cli.reporting.sections.gallery import Thumbnail, select_thumbnails
from xai_cli.storage.files import sanitize_filename
from xai_cli.storage.run_directory import Run

_MAX_CONCEPTS = 24
_MAX_KEY_ENTRIES = 16
_CONCEPTS_PER_FIGURE = 8
_IMAGES_PER_ROW = 6
_CONCEPT_TILE_COUNT = 7
_OUTLINE_RADII = {"white": 3, None: 2}  # by colour, where None is the concept's

type Tile = tuple[Image.Image, list[str]]


def save_examples(run: Run, method: MethodTables, thumbnails: Sequence[Thumbnail], maps: np.ndarray) -> list[Path]:
    """Draw the strongest examples of each concept with its region outlined, a weak one, and its pixel maps."""
    crops = load_table(run, "crops.csv")
    if crops.empty:
        return []
    by_file = {thumbnail.file: thumbnail for thumbnail in thumbnails}
    crops = crops[(crops["method"] == method.name) & crops["file"].isin(by_file)]
    pixel_tiles = _draw_pixel_maps(run, method, by_file)
    example_count = _CONCEPT_TILE_COUNT - 1 - max(map(len, pixel_tiles.values()), default=0)
    masses = maps.mean((2, 3))
    is_ranked = "rank" in method.concepts
    shown = (method.ranked if is_ranked else method.concepts.sort_values("mass_share", ascending=False))[:_MAX_CONCEPTS]
    rows = []
    for _, concept in shown.iterrows():
        number = int(concept["concept"])
        colour = get_concept_colour(number - 1)
        tiles: list[Tile] = []
        for file in crops.loc[crops["concept"] == number, "file"][:example_count]:
            thumbnail = by_file[file]
            image = draw_outline(resize_to_tile(thumbnail.image), maps[thumbnail.index, number - 1], colour)
            tiles.append((image, _format_truth(thumbnail)))
        heading = [capitalize_first(method.format_concept(number)), *([] if tiles else ["(never found)"])]
        if tiles:  # a concept can be the absence of an artefact, which only an image without the concept reveals
            weakest = thumbnails[int(masses[[item.index for item in thumbnails], number - 1].argmin())]
            tiles.append((resize_to_tile(weakest.image), ["Weakest:", *_format_truth(weakest)]))
        if is_ranked and pd.notna(concept["effect"]):
            verdict = "" if concept["effect_significant"] else " (undecided)"
            heading.append(
                f"{round(100 * concept['effect']):+d} pts for {get_display_name(concept['effect_class'])}{verdict}"
            )
        if number in method.links:
            link = f"goes with {get_display_name(method.links[number]['class'])}"
        else:
            link = "no clear class" if len(method.classes) else "its colour"
        rows.append(ImageRow(heading, tiles + pixel_tiles.get(number, []), [(colour, link)]))
    subtitle = "The strongest held-out examples of each concept, and the weakest in the gallery."
    if is_ranked:
        subtitle += " Points (pts) are the rise in a class's probability when the concept is put into other images."
    if len(shown) < len(method.concepts):
        subtitle += f" The first {len(shown)} of {len(method.concepts)} concepts."
    paths = []
    for page, page_rows in enumerate(batched(rows, _CONCEPTS_PER_FIGURE, strict=False), 1):
        title = f"Concepts of {format_term(method.name)}" + ", continued" * (page > 1)
        stem = f"concepts-{sanitize_filename(method.name)}" + (f"-{page}" if page > 1 else "")
        paths.append(save_figure(plot_image_rows(page_rows, title=title, subtitle=subtitle), run, stem))
    return paths


def _format_truth(thumbnail: Thumbnail) -> list[str]:
    return [format_label_set(thumbnail.actual)] if thumbnail.actual else []


def draw_outline(image: Image.Image, values: np.ndarray, colour: Colour) -> Image.Image:
    """Return `image` with a line around the region where the map `values` exceeds half of its peak."""
    resized = np.asarray(Image.fromarray(values.astype(np.float32)).resize(image.size, Image.Resampling.BILINEAR))
    region = Image.fromarray(resized > resized.max() / 2).convert("L")
    outlined = image.convert("RGB")
    # A white line under the coloured one keeps it visible on any background.
    for fill, radius in _OUTLINE_RADII.items():
        blurred = np.asarray(ImageOps.expand(region, radius).filter(ImageFilter.BoxBlur(radius)))
        is_edge = ((blurred > 0) & (blurred < 255))[radius:-radius, radius:-radius]
        outlined.paste(fill or colour, mask=Image.fromarray(is_edge))
    return outlined


def _draw_pixel_maps(run: Run, method: MethodTables, by_file: Mapping[str, Thumbnail]) -> dict[int, list[Tile]]:
    arrays = load_array(run, f"gallery/{method.name}-relevance.npy")
    table = load_table(run, "gallery/concept_maps.csv")
    tiles: dict[int, list[Tile]] = {}
    if arrays is not None and not table.empty:
        for row, relevance in zip(table[table["method"] == method.name].itertuples(), arrays, strict=False):
            if row.file in by_file:
                image = draw_relevance_overlay(resize_to_tile(by_file[row.file].image), relevance / np.float32(127))
                tiles.setdefault(row.concept, []).append((image, [f"Pixels: {format_label_set(str(row.label))}"]))
    return tiles


def _build_key(method: MethodTables, maps: np.ndarray, thumbnails: Sequence[Thumbnail]) -> ColourKey:
    """Return the colours and names of the concepts that are strongest in `thumbnails`."""
    names = method.list_legend_names()
    strengths = maps[[thumbnail.index for thumbnail in thumbnails]].max((0, 2, 3)).astype(int)
    shown = sorted(np.argsort(-strengths, kind="stable")[:_MAX_KEY_ENTRIES].tolist())
    key = [(get_concept_colour(index), names[index]) for index in shown]
    if len(shown) < len(names):
        key.append(((255, 255, 255), f"and {len(names) - len(shown)} more"))
    return key


def _draw_overlay(thumbnail: Thumbnail, maps: np.ndarray) -> Image.Image:
    return draw_concept_overlay(resize_to_tile(thumbnail.image), maps[thumbnail.index] / np.float32(255))


def save_method_comparison(
    run: Run, methods: Sequence[MethodTables], thumbnails: Sequence[Thumbnail], maps: Mapping[str, np.ndarray]
) -> Path:
    """Draw every method's concepts on the same images (Sizikova et al., Figure 4)."""
    shown = sorted(select_thumbnails(thumbnails, _IMAGES_PER_ROW), key=lambda thumbnail: thumbnail.actual)
    originals = [(item.image, [format_label_set(item.actual) if item.actual else item.file]) for item in shown]
    rows = [ImageRow(["Image"], originals)]
    for method in methods:
        tiles = [(_draw_overlay(thumbnail, maps[method.name]), ()) for thumbnail in shown]
        rows.append(ImageRow([format_term(method.name)], tiles, _build_key(method, maps[method.name], shown)))
    subtitle = "Held-out images. Each location has the colour of its strongest concept."
    axes = plot_image_rows(rows, title="The methods on the same images", subtitle=subtitle)
    return save_figure(axes, run, "comparison")


def save_predictions(run: Run, method: MethodTables, thumbnails: Sequence[Thumbnail], maps: np.ndarray) -> list[Path]:
    """Draw the concepts of correct and of wrong predictions (Sizikova et al., Figure 5)."""
    rows = []
    for heading, correct in (("Correct", True), ("Wrong", False)):
        if shown := select_thumbnails([item for item in thumbnails if item.correct is correct], _IMAGES_PER_ROW):
            tiles = [(_draw_overlay(thumbnail, maps), thumbnail.caption) for thumbnail in shown]
            rows.append(ImageRow([heading], tiles, _build_key(method, maps, shown)))
    if not rows:
        return []
    subtitle = f"Held-out images with the concepts of {format_term(method.name)}."
    if all(thumbnail.correct is not False for thumbnail in thumbnails):
        subtitle += " None of the kept images is wrong."
    axes = plot_image_rows(rows, title="Predictions and their concepts", subtitle=subtitle)
    return [save_figure(axes, run, "predictions")]
