"""Per-patient sums, from which intervals and tests take their variances: rows of one patient are not independent."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from xai_cli.grouping import encode_groups


def divide_or_nan(numerator: ArrayLike, denominator: ArrayLike) -> np.ndarray:
    """Return `numerator / denominator`, with NaN where `denominator` is not positive."""
    quotient = np.full(np.broadcast(numerator, denominator).shape, np.nan)
    divisors = np.asarray(denominator)
    return np.divide(np.asarray(numerator), divisors, out=quotient, where=divisors > 0)


def to_columns(values: ArrayLike) -> np.ndarray:
    """Return `values` `(N,)` or `(N, C)` as a float64 matrix `(N, C)`."""
    array = np.asarray(values, dtype=np.float64)
    return array[:, None] if array.ndim == 1 else array


def sum_by_patient(values: np.ndarray, patient_indices: np.ndarray) -> np.ndarray:
    """Reduce `values` `(N, C)` to `(patients, C)`."""
    patient_count = patient_indices.max(initial=-1) + 1
    if np.array_equal(patient_indices, np.arange(len(values))):
        return values.astype(np.float64)
    sums = np.zeros((values.shape[1], patient_count))
    for index, column in enumerate(np.asfortranarray(values).T):
        sums[index] = np.bincount(patient_indices, column, patient_count)
    return sums.T


@dataclass(frozen=True)
class PatientMean:
    """A weighted mean over rows with its cluster-robust moments. All fields but `sums` have shape `(C,)`."""

    value: np.ndarray
    standard_error: np.ndarray  # NaN with fewer than two patients
    skewness: np.ndarray  # of the mean, not of one row
    patient_count: np.ndarray  # Kish's effective number
    total_weight: np.ndarray
    sums: np.ndarray  # (patients, C), weighted

    @classmethod
    def from_rows(cls, values: ArrayLike, groups: ArrayLike | None, weights: ArrayLike | None) -> Self:
        """Summarise `values` `(N,)` or `(N, C)`. NaN values get weight 0."""
        columns = to_columns(values)
        row_weights = ~np.isnan(columns) * (1.0 if weights is None else to_columns(weights))
        patient_indices = encode_groups(groups, len(columns))
        sums = sum_by_patient(np.nan_to_num(columns) * row_weights, patient_indices)
        sizes = sum_by_patient(row_weights, patient_indices)
        total_weight = sizes.sum(0)
        value = divide_or_nan(sums.sum(0), total_weight)
        shares = divide_or_nan(sizes, total_weight)
        # A patient pulls the mean towards their own rows, which shrinks their residual by 1 − share.
        residuals = divide_or_nan(sums - value * sizes, total_weight * np.sqrt((1 - shares).clip(0)))
        standard_error = np.sqrt(np.square(residuals).sum(0))
        standard_error[standard_error <= 1e-12 * np.abs(value)] = 0  # rounding error of a constant column
        skewness = np.nan_to_num(divide_or_nan((np.square(residuals) * residuals).sum(0), standard_error**3))
        return cls(value, standard_error, skewness, divide_or_nan(1, np.square(shares).sum(0)), total_weight, sums)

    @property
    def degrees_of_freedom(self) -> np.ndarray:
        return np.maximum(self.patient_count - 1, 1)


@dataclass(frozen=True)
class RankedLabel:
    """The rows on which one label is known, ranked by score. Both classes are present."""

    row_indices: np.ndarray
    is_positive: np.ndarray
    patient_indices: np.ndarray
    ranks: np.ndarray  # mid-ranks, centred on 0

    @classmethod
    def from_column(cls, truth: np.ndarray, scores: np.ndarray, patient_indices: np.ndarray) -> Self | None:
        """Rank `scores` `(N,)`. Return None unless `truth` `(N,)` holds both 0 and 1."""
        row_indices = np.flatnonzero(((truth == 0) | (truth == 1)) & ~np.isnan(scores))
        is_positive = truth[row_indices] == 1
        if is_positive.all() or not is_positive.any():
            return None
        ranks = compute_centered_ranks(scores[row_indices])
        return cls(row_indices, is_positive, patient_indices[row_indices], ranks)

    @property
    def positive_count(self) -> int:
        return int(np.count_nonzero(self.is_positive))

    @property
    def negative_count(self) -> int:
        return len(self.ranks) - self.positive_count

    @property
    def contrast(self) -> np.ndarray:
        """Row weights such that `contrast @ ranks` is AUROC − 0.5."""
        centered_truth = self.is_positive - self.positive_count / len(self.ranks)
        return centered_truth / (self.positive_count * self.negative_count)

    @property
    def auroc(self) -> float:
        return 0.5 + float(self.ranks[self.is_positive].sum()) / (self.positive_count * self.negative_count)

    def compute_null_variance(self) -> float:
        """Return the AUROC's variance when labels are permuted among independent rows."""
        return float(np.square(self.contrast).sum() * self.ranks.var(ddof=1))

    def compute_design_effect(self) -> float:
        """Return the factor, at least 1, by which repeated patients inflate the AUROC's variance.

        It is conditional on the labels. Only the scores' intraclass correlation is estimated, from all rows, so a
        small `positive_count` does not make it unstable.
        """
        sizes = np.bincount(self.patient_indices)
        pair_count = (sizes * (sizes - 1)).sum()
        if not pair_count or not self.ranks.any():
            return 1.0
        within_squares = np.square(self.ranks - self._compute_patient_means(sizes)).sum()
        within_variance = within_squares / (len(self.ranks) - np.count_nonzero(sizes))
        correlation = 1 - within_variance / self.ranks.var(ddof=1)
        contrast = self.contrast
        inflation = np.square(np.bincount(self.patient_indices, contrast)).sum() / np.square(contrast).sum()
        return max(1.0, float(1 + max(correlation, 0) * (inflation - 1)))

    def _compute_patient_means(self, sizes: np.ndarray) -> np.ndarray:
        return (np.bincount(self.patient_indices, self.ranks) / sizes.clip(1))[self.patient_indices]

    def compute_placements(self) -> np.ndarray:
        """Return each row's share of correctly ordered pairs (DeLong et al. 1988). Each class's mean is the AUROC."""
        placements = np.empty(len(self.ranks))
        for members, sign in ((self.is_positive, 1), (~self.is_positive, -1)):
            ranks = self.ranks[members]
            placements[members] = 0.5 + sign * (ranks - compute_centered_ranks(ranks)) / (len(members) - len(ranks))
        return placements


def compute_centered_ranks(scores: np.ndarray) -> np.ndarray:
    """Return the mid-ranks of `scores` `(N,)`, less their mean."""
    _, value_indices, counts = np.unique(scores, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2 - len(scores) / 2)[value_indices]


def rank_labels(truth: ArrayLike, scores: ArrayLike, groups: ArrayLike | None) -> list[RankedLabel | None]:
    """Rank each column. `truth` and `scores` are `(N,)` or `(N, L)`, and broadcast against each other."""
    truth_columns, score_columns = np.broadcast_arrays(to_columns(truth), to_columns(scores))
    patient_indices = encode_groups(groups, len(truth_columns))
    return [
        RankedLabel.from_column(label_truth, label_scores, patient_indices)
        for label_truth, label_scores in zip(truth_columns.T, score_columns.T, strict=True)
    ]
