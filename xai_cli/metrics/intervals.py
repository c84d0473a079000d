"""95% intervals that keep each patient's rows together.

Each function returns an array `(3, C)` of value, low and high. `groups` `(N,)` is each row's patient; None makes each
row one patient. No interval has zero width: where the data cannot bound a value, the ends are NaN. An interval is for
one quantity; `xai_cli.metrics.significance` decides claims.

Example:
    >>> recall, low, high = compute_proportion_interval(predicted, groups, weights=truth == 1)
"""

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import special

from xai_cli.grouping import encode_groups
from xai_cli.metrics.patient_sums import (
    PatientMean,
    RankedLabel,
    divide_or_nan,
    rank_labels,
    sum_by_patient,
    to_columns,
)

_TAIL_PROBABILITY = 0.025
_NORMAL_QUANTILE = 1.959963984540054
_RESAMPLE_COUNT = 1000
_MAX_BUCKET_COUNT = 1000  # patients are pooled at random into buckets, so that large tables resample as fast
_BISECTION_STEPS = 40


def compute_mean_interval(
    values: ArrayLike,
    groups: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    bounds: tuple[float, float] | None = None,
) -> np.ndarray:
    """Return the mean of each column with a cluster-robust t interval, widened on its skewed side (Hall 1992).

    Args:
        values: `(N,)` or `(N, C)`; pass differences for a paired interval. NaN rows are left out.
        groups: `(N,)` patient IDs.
        weights: `(N,)` or `(N, C)` row weights or a mask.
        bounds: The range of one value, if known. The interval then allows for unseen patients at either bound.
    """
    mean = PatientMean.from_rows(values, groups, weights)
    quantile = special.stdtrit(mean.degrees_of_freedom, 1 - _TAIL_PROBABILITY)
    standard_error = np.where(mean.standard_error > 0, mean.standard_error, np.nan)
    low = mean.value - standard_error * np.maximum(quantile, _invert_hall_transform(quantile, mean.skewness))
    high = mean.value - standard_error * np.minimum(-quantile, _invert_hall_transform(-quantile, mean.skewness))
    if bounds is not None:
        unseen_share = 1 - _TAIL_PROBABILITY ** (1 / mean.patient_count)
        low = np.fmin(low, mean.value + unseen_share * (bounds[0] - mean.value)).clip(*bounds)
        high = np.fmax(high, mean.value + unseen_share * (bounds[1] - mean.value)).clip(*bounds)
    return np.stack([mean.value, low, high])


def _invert_hall_transform(quantile: np.ndarray, skewness: np.ndarray) -> np.ndarray:
    """Solve t + γ(t²/3 + 1/6) + γ²t³/27 = quantile for t, in a form that is stable at γ = 0."""
    shifted = quantile - skewness / 6
    root = np.cbrt(1 + skewness * shifted)
    return 3 * shifted / (root**2 + root + 1)


def compute_proportion_interval(
    successes: ArrayLike, groups: ArrayLike | None = None, weights: ArrayLike | None = None
) -> np.ndarray:
    """Return each column's proportion with a Clopper-Pearson interval on the effective sample size.

    The size follows Korn and Graubard (1998), and lies between the numbers of patients and of trials.

    Args:
        successes: `(N,)` or `(N, C)` of booleans, or each row's share of successes.
        groups: `(N,)` patient IDs.
        weights: `(N,)` or `(N, C)`: a mask of the rows that count, or each row's number of trials.
    """
    mean = PatientMean.from_rows(successes, groups, weights)
    proportion = mean.value.clip(0, 1)
    quantile = special.stdtrit(mean.degrees_of_freedom, 1 - _TAIL_PROBABILITY)
    size = divide_or_nan(proportion * (1 - proportion), np.square(mean.standard_error * quantile / _NORMAL_QUANTILE))
    size = np.fmax(np.minimum(size, mean.total_weight), mean.patient_count)
    success_count = proportion * size
    failure_count = size - success_count
    low = np.where(success_count == 0, 0, special.betaincinv(success_count, failure_count + 1, _TAIL_PROBABILITY))
    high = np.where(failure_count == 0, 1, special.betaincinv(success_count + 1, failure_count, 1 - _TAIL_PROBABILITY))
    return np.stack([proportion, low, high])


def compute_auroc_interval(truth: ArrayLike, scores: ArrayLike, groups: ArrayLike | None = None) -> np.ndarray:
    """Return each column's AUROC with Newcombe's (2006) score interval; NaN where a column lacks either class.

    Its variance is scaled by the design effect of repeated patients, or up to DeLong's estimate if that is larger.

    Args:
        truth: `(N,)` or `(N, L)` of 0, 1, or NaN for unknown.
        scores: `(N,)` or `(N, L)`; broadcast against `truth`.
        groups: `(N,)` patient IDs.
    """
    summaries = [_summarize_auroc(label) if label else [np.nan] * 5 for label in rank_labels(truth, scores, groups)]
    auroc, positive_count, negative_count, design_effect, observed_variance = np.reshape(summaries, (-1, 5)).T

    def compute_model_variance(area: np.ndarray) -> np.ndarray:
        dependence = ((positive_count + negative_count) / 2 - 1) * ((1 - area) / (2 - area) + area / (1 + area))
        return area * (1 - area) * (1 + dependence) / (positive_count * negative_count)

    scale = _NORMAL_QUANTILE**2 * np.fmax(
        design_effect, divide_or_nan(observed_variance, compute_model_variance(auroc))
    )
    inner = np.stack([auroc, auroc])
    outer = np.stack([0 * auroc, 0 * auroc + 1])
    for _ in range(_BISECTION_STEPS):
        middle = (inner + outer) / 2
        is_inside = np.square(middle - auroc) <= scale * compute_model_variance(middle)
        inner = np.where(is_inside, middle, inner)
        outer = np.where(is_inside, outer, middle)
    return np.vstack([auroc, outer])


def _summarize_auroc(label: RankedLabel) -> list[float]:
    class_sizes = np.where(label.is_positive, label.positive_count, label.negative_count)
    influence = np.bincount(label.patient_indices, (label.compute_placements() - label.auroc) / class_sizes)
    return [
        label.auroc,
        label.positive_count,
        label.negative_count,
        label.compute_design_effect(),
        influence @ influence,
    ]


def compute_macro_interval(intervals: np.ndarray, draws: np.ndarray | None = None) -> np.ndarray:
    """Return `(3,)`: the mean over labels of `intervals` `(3, L)`, with their margins added in quadrature.

    That treats labels as independent. `draws` `(1 + resamples,)`, a `Bootstrap` of the same mean, widens the
    interval where they are correlated. Labels whose value is NaN are left out.
    """
    value, low, high = intervals[:, ~np.isnan(intervals[0])]
    if not len(value):
        return np.full(3, np.nan)
    mean = value.mean()
    _, bootstrap_low, bootstrap_high = np.full(3, np.nan) if draws is None else compute_interval(draws)
    macro_low = np.fmin(mean - np.linalg.norm(value - low) / len(value), bootstrap_low)
    macro_high = np.fmax(mean + np.linalg.norm(high - value) / len(value), bootstrap_high)
    return np.array([mean, macro_low, macro_high])


class Bootstrap:
    """Resamples patients, for statistics with no closed-form interval. It undercovers below about 30 patients.

    Each method returns `(1 + resamples, C)`: the statistic of the data, and then that of each resample.
    """

    def __init__(self, groups: np.ndarray, seed: int = 0) -> None:
        self.groups = groups
        patient_indices = encode_groups(groups, len(groups))
        patient_count = patient_indices.max() + 1
        bucket_count = min(patient_count, _MAX_BUCKET_COUNT)
        generator = np.random.default_rng(seed)
        self.bucket_indices = generator.permutation(patient_count)[patient_indices] % bucket_count
        draws = generator.multinomial(bucket_count, np.full(bucket_count, 1 / bucket_count), _RESAMPLE_COUNT)
        self.draws = np.vstack([np.ones(bucket_count), draws])

    def resample_sums(self, values: np.ndarray) -> np.ndarray:
        """Resample the column sums of `values` `(N, ...)`."""
        return self.draws @ sum_by_patient(values.reshape(len(values), -1), self.bucket_indices)

    def resample_means(self, values: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Resample the column means of `values` over the rows in `mask`."""
        return divide_or_nan(self.resample_sums(values * mask), self.resample_sums(mask))

    def resample_aurocs(self, truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Resample each column's AUROC from its placement values, which needs no sort per resample."""
        placements = np.zeros(to_columns(scores).shape, order="F")
        for index, label in enumerate(rank_labels(truth, scores, None)):
            if label:
                placements[label.row_indices, index] = label.compute_placements()
        positive_means = self.resample_means(placements, truth == 1)
        negative_means = self.resample_means(placements, truth == 0)
        return (positive_means + negative_means - positive_means[0]).clip(0, 1)


def compute_interval(draws: np.ndarray) -> np.ndarray:
    """Return value, low and high from `Bootstrap` draws `(1 + resamples, ...)`. Ends that coincide become NaN."""
    ordered = np.sort(draws[1:], 0)
    last_index = np.isfinite(draws[1:]).sum(0, keepdims=True) - 1
    low, high = (
        np.take_along_axis(ordered, np.rint(probability * last_index).astype(int), 0)[0]
        for probability in (_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY)
    )
    has_width = high - low > 1e-12 * np.abs(high)
    return np.stack([draws[0], np.where(has_width, low, np.nan), np.where(has_width, high, np.nan)])
