"""Scores of predicted probabilities.

In every function, `truth` is (rows, labels) of 1, 0, or NaN for unknown; `logits` is (rows, labels), the log-odds of
each label; and `groups` is (rows,), each row's patient.
"""

import numpy as np
import pandas as pd
lazy from scipy import special

from xai_cli.grouping import encode_groups
from xai_cli.metrics.calibration import fit_logistic_lines
from xai_cli.metrics.classification import INTERVAL_COLUMNS, average_labels, to_interval_columns
from xai_cli.metrics.intervals import compute_macro_interval, compute_mean_interval
from xai_cli.metrics.patient_sums import divide_or_nan

_NORMAL_QUANTILE = 1.959963984540054
_MIN_SLOPE_COUNT = 10  # of each label value


def evaluate_probabilities(
    truth: np.ndarray, logits: np.ndarray, groups: np.ndarray
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the Brier score, macro AUPRC and pooled calibration slope with intervals, and the first two by label.

    The baselines are those of predicting each label's prevalence, and 1 for the slope.
    """
    is_known = ~np.isnan(truth)
    squared_errors = np.square(special.expit(logits) - truth)
    prevalences = divide_or_nan((truth == 1).sum(0), is_known.sum(0))
    average_precision = _compute_average_precision_interval(truth, logits, groups)
    brier_score = compute_mean_interval(average_labels(squared_errors), groups, is_known.sum(1), (0, 1))[:, 0]
    constant_brier_score = np.nansum(np.square(prevalences - truth)) / is_known.sum()
    rows = {
        "macro_auprc": [
            *compute_macro_interval(average_precision),
            average_labels(prevalences + 0 * average_precision[0]),
        ],
        "brier_score": [*brier_score, constant_brier_score],
        "calibration_slope": [*compute_calibration_slope(truth, logits, groups), 1],
    }
    overall = pd.DataFrame(rows, [*INTERVAL_COLUMNS, "baseline"], dtype=float).T.dropna(subset="value")
    by_label = to_interval_columns("auprc", average_precision) | {"brier_score": average_labels(squared_errors.T)}
    return overall.rename_axis("metric"), pd.DataFrame(by_label)


def _count_ranked_outcomes(truth: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For one label, return the cumulative true and false positives at each distinct score, from the highest."""
    is_known = ~np.isnan(truth)
    order = np.argsort(-scores[is_known])
    is_last_of_tie = np.diff(scores[is_known][order], append=-np.inf) != 0
    is_positive = truth[is_known][order] == 1
    return is_positive.cumsum()[is_last_of_tie], (~is_positive).cumsum()[is_last_of_tie]


def _compute_average_precision_interval(truth: np.ndarray, logits: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return (3, labels). The interval is binomial in the number of patients with the label."""
    values = np.full(truth.shape[1], np.nan)
    patient_counts = np.ones(truth.shape[1])
    for label in np.flatnonzero((truth == 1).any(0) & (truth == 0).any(0)):
        true_positives, false_positives = _count_ranked_outcomes(truth[:, label], logits[:, label])
        precisions = true_positives / (true_positives + false_positives)
        values[label] = min(np.diff(true_positives, prepend=0) @ precisions / true_positives[-1], 1)
        patient_counts[label] = len(np.unique(groups[truth[:, label] == 1]))
    successes = values * patient_counts
    failures = patient_counts - successes
    high = np.where(failures == 0, 1, special.betaincinv(successes + 1, failures, 0.975))
    return np.stack([values, special.betaincinv(successes, failures + 1, 0.025), high])


def compute_calibration_slope(truth: np.ndarray, logits: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the slope of a logistic regression of all known labels on their logits, with a cluster-robust interval.

    It is 1 for calibrated probabilities and lower for overconfident ones. It is NaN with fewer than ten cells of
    either value, or if the logits are constant or separate the labels.
    """
    rows, labels = np.nonzero(~np.isnan(truth))
    targets = truth[rows, labels].astype(np.float64)
    predictors = logits[rows, labels].astype(np.float64)
    is_positive = targets == 1
    if min(is_positive.sum(), (~is_positive).sum()) < _MIN_SLOPE_COUNT:
        return np.full(3, np.nan)
    if predictors[is_positive].min() >= predictors[~is_positive].max():
        return np.full(3, np.nan)
    parameters = fit_logistic_lines(targets[:, None], predictors[:, None])[:, 0]
    design = np.stack([predictors, np.ones_like(predictors)])
    probabilities = special.expit(parameters @ design)
    hessian = (design * probabilities * (1 - probabilities)) @ design.T
    influences = np.linalg.pinv(hessian)[0] @ design * (targets - probabilities)
    margin = _NORMAL_QUANTILE * np.linalg.norm(np.bincount(encode_groups(groups, len(groups))[rows], influences))
    return parameters[0] + np.array([0, -margin, margin] if margin > 0 else [0, np.nan, np.nan])
