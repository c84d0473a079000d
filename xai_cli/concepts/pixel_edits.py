"""Edits of pixels that may reproduce a concept: a fixed pattern, a change of colour, or a moving marker."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from xai_cli.concepts.sampling import resize_maps

_CORE_FRACTION = 2 / 3  # of each side of the threshold; the images nearest to it are the least certain
_MAX_PATTERN_SPREAD = 0.1  # of the distance between the pattern and the images without it
_MAX_PATTERN_DISTANCE = 0.25  # likewise, for one image
_MIN_PATTERN_AREA = 0.001
_BLUR_GRID_SIZE = 14
_REGION_START = 0.3  # of a map's peak; the region is opaque from twice this value


@dataclass(frozen=True, eq=False)
class PixelEdit:
    """An edit that should add a concept to the images at `recipients`, or remove it if `sign` is −1.

    `inverse` undoes it on the other images, where that is possible.
    """

    apply: Callable[[Tensor], Tensor]
    recipients: np.ndarray
    sign: int = 1
    inverse: PixelEdit | None = None


def iter_pixel_edits(images: Tensor, maps: Tensor, absent_count: int) -> Iterator[PixelEdit]:
    """Yield candidate edits, whose recipients index `images`.

    Args:
        images: (N, channels, height, width), in ascending order of the concept's mass.
        maps: (N, h, w): the concept's maps, with cells that tile the image.
        absent_count: The number of leading images that lack the concept, from 1 to N − 1.
    """
    recipients = np.arange(absent_count)
    without_concept = images[: round(_CORE_FRACTION * absent_count)]
    donor_count = round(_CORE_FRACTION * (len(images) - absent_count))
    with_concept = images[-donor_count:]
    is_pattern = torch.zeros_like(images[0, 0], dtype=torch.bool)
    # A concept can also be what a pattern covers, such as the dark edge that a border hides.
    for sign, groups in ((1, (with_concept, without_concept)), (-1, (without_concept, with_concept))):
        pattern, mask = find_fixed_pattern(*groups)
        if mask.float().mean() < _MIN_PATTERN_AREA:
            continue
        is_pattern |= mask
        distances, other_distances = ((x - pattern)[:, :, mask].abs().mean((1, 2)) for x in (images, groups[1]))
        has_pattern = distances < _MAX_PATTERN_DISTANCE * other_distances.median()
        if has_pattern.any():  # these groups are purer than the concept's, so the pattern can be completed
            yield _fit_pattern_edit(images, has_pattern, sign)
    if not is_pattern.all():
        yield PixelEdit(_fit_color_transfer(without_concept, with_concept, ~is_pattern), recipients)
    details = _extract_details(with_concept, maps[-donor_count:])
    yield PixelEdit(lambda x: x + details[-1 - torch.arange(len(x)) % donor_count], recipients)


def find_fixed_pattern(
    images: Tensor, other_images: Tensor, quantile: float = 0.75, other_quantile: float = 0.25
) -> tuple[Tensor, Tensor]:
    """Return the median of `images` (N, channels, height, width), and the mask of the pixels where it is a pattern.

    There, the `quantile` of the distances of `images` from the median is far below `other_quantile` of the others'.
    """
    median = images.median(0).values
    spread = _measure_spread(images, median, quantile)
    return median, spread < _MAX_PATTERN_SPREAD * _measure_spread(other_images, median, other_quantile)


def _measure_spread(images: Tensor, center: Tensor, quantile: float) -> Tensor:
    """Return (height, width): the `quantile` of the distances of `images` from `center`."""
    return (images - center).abs().amax(1).kthvalue(max(1, round(quantile * len(images))), 0).values


def _fit_pattern_edit(images: Tensor, has_pattern: Tensor, sign: int) -> PixelEdit:
    """Return the edit that pastes the pattern of `images[has_pattern]` into the others."""
    marked = images[has_pattern]
    unmarked = images[~has_pattern]
    pattern, mask = find_fixed_pattern(marked, unmarked, 0.9, 0.75)
    # Resizing blends a pattern's outline with the image, and a network responds strongly to a harder edge.
    is_covered = functional.max_pool2d(mask[None].float(), 3, 1, 1)[0] > 0
    background = unmarked.median(0).values
    transparency = _measure_spread(marked, pattern, 0.5) / (_measure_spread(unmarked, background, 0.5) + 1e-6)
    gain = torch.where(is_covered, transparency.clamp(max=1) * ~mask, 1)
    paste = partial(torch.addcmul, (pattern - gain * background) * is_covered, gain)
    inverse = PixelEdit(partial(_fill_region, is_covered), np.flatnonzero(has_pattern.cpu()))
    return PixelEdit(paste, np.flatnonzero(~has_pattern.cpu()), sign, inverse)


def _fill_region(mask: Tensor, images: Tensor) -> Tensor:
    """Replace the pixels in `mask` by the mean of the nearby others. Those that have none nearby are blurred."""
    weights = (~mask).to(images)[None, None] + 1e-4
    return torch.where(mask, _blur_images(images * weights) / _blur_images(weights), images)


def _blur_images(images: Tensor) -> Tensor:
    return resize_maps(functional.adaptive_avg_pool2d(images, _BLUR_GRID_SIZE), images.shape[2:])


def _fit_color_transfer(source: Tensor, target: Tensor, mask: Tensor) -> Callable[[Tensor], Tensor]:
    """Return the map that gives each channel of `source` the typical mean and contrast of `target`, within `mask`."""
    (deviation, mean), (target_deviation, target_mean) = (
        torch.stack(torch.std_mean(x[:, :, mask], 2)).median(1).values[..., None, None] for x in (source, target)
    )
    gain = (target_deviation + 1e-6) / (deviation + 1e-6)
    return partial(torch.addcmul, target_mean - gain * mean, gain)


def _extract_details(images: Tensor, maps: Tensor) -> Tensor:
    """Return the high frequencies of `images` around each map's peak. Pasting the pixels would add a seam."""
    weights = resize_maps(maps[:, None], images.shape[2:])
    weights = (weights / (_REGION_START * weights.amax((2, 3), keepdim=True)).clamp_min(1e-30) - 1).clamp(0, 1)
    return weights * (images - _blur_images(images))
