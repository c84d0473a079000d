"""Test whether a label can be predicted from how the images were acquired, without any model."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from xai_cli.datasets.images.appearance import STATISTIC_PROPERTIES
from xai_cli.datasets.images.loading import ImageSet
from xai_cli.datasets.splits import sample_indices
from xai_cli.grouping import encode_groups
from xai_cli.metrics.intervals import compute_auroc_interval
from xai_cli.metrics.significance import compute_auroc_p_values, find_significant

COHORT_PROPERTY = "cohort"
# Disease itself shifts colour and brightness a little, and a large set makes any shift significant.
MIN_FLAGGED_AUROC = {"colour": 0.8, "brightness": 0.8, "border": 0.8, "size": 0.65, "format": 0.6, COHORT_PROPERTY: 0.5}
_MAX_IMAGE_COUNT = 10_000
_MAX_SIZE_CATEGORIES = 5


class Predictors(NamedTuple):
    """The candidate statistics of one property: `names` and `values` shaped `(N, len(names))`."""

    property_name: str
    column: str  # of data.cohorts, or empty
    names: list[str]
    values: np.ndarray


def check_data(images: ImageSet) -> pd.DataFrame:
    """Return, for each label and each of colour, size, format, brightness, border and cohort, its best statistic.

    The rows have the columns of `data_check.csv`. `p_value` is a two-sided rank test that allows for repeated
    patients, multiplied by the number of statistics from which the best was selected. `significant` allows for all
    rows, and `flagged` also requires the property's `MIN_FLAGGED_AUROC`.

    Example:
        >>> check_data(images).query("flagged")[["label", "property"]]  # doctest: +SKIP
          label property
        0    tb   colour
    """
    indices = sample_indices(np.arange(len(images.names)), _MAX_IMAGE_COUNT, seed=0)
    groups = encode_groups(images.patients[indices], len(indices))
    all_predictors = list(_iter_predictors(images, indices))
    first_label = int(images.exclusive and len(images.label_names) == 2)  # two classes mirror each other
    rows = []
    for name, truth in list(zip(images.label_names, images.labels[indices].T, strict=True))[first_label:]:
        is_known = ~np.isnan(truth)
        if len(np.unique(truth[is_known])) == 2:
            for predictors in all_predictors:
                known = predictors._replace(values=predictors.values[is_known])
                rows.append({"label": name} | _evaluate_best_statistic(truth[is_known], known, groups[is_known]))
    frame = pd.DataFrame(rows)
    if rows:
        frame["significant"] = find_significant(frame["p_value"])
        frame["flagged"] = frame["significant"] & (frame["auroc"] >= frame["property"].map(MIN_FLAGGED_AUROC))
    return frame


def _iter_predictors(images: ImageSet, indices: np.ndarray) -> Iterator[Predictors]:
    statistics = pd.DataFrame(images.appearance[indices], columns=list(STATISTIC_PROPERTIES))
    for property_name in dict.fromkeys(STATISTIC_PROPERTIES.values()):
        columns = statistics[[name for name, owner in STATISTIC_PROPERTIES.items() if owner == property_name]]
        if property_name == "size":  # one class may have a single size that lies between those of the other
            sizes = pd.Series([f"{width:.0f} × {height:.0f}" for width, height in columns[["width", "height"]].values])
            columns = columns.join(pd.get_dummies(sizes)[sizes.value_counts().index[:_MAX_SIZE_CATEGORIES]])
        yield _create_predictors(property_name, "", columns)
    yield _create_predictors("format", "", pd.get_dummies(images.file_formats[indices]))
    for name, cohort in images.cohorts.iloc[indices].items():
        yield _create_predictors(COHORT_PROPERTY, str(name), pd.get_dummies(cohort))


def _create_predictors(property_name: str, column: str, frame: pd.DataFrame) -> Predictors:
    return Predictors(property_name, column, list(map(str, frame.columns)), frame.to_numpy(dtype=np.float64))


def _evaluate_best_statistic(truth: np.ndarray, predictors: Predictors, groups: np.ndarray) -> dict[str, Any]:
    """Select the statistic whose mean rank differs most between the classes, and test it."""
    is_positive = truth == 1
    ranks = pd.DataFrame(predictors.values).rank().to_numpy()
    differences = ranks[is_positive].mean(0) - ranks[~is_positive].mean(0)
    # Of two mirrored indicators, this selects the category that is more frequent among the positives.
    best = int(np.argmax(np.abs(differences) + 1e-6 * np.sign(differences)))
    values = predictors.values[:, best]
    scores = -values if differences[best] < 0 else values
    auroc, low, high = compute_auroc_interval(truth, scores, groups)[:, 0]
    test_count = 2 * max(1, int(np.count_nonzero(np.ptp(predictors.values, axis=0))))
    return {
        "property": predictors.property_name,
        "column": predictors.column,
        "statistic": predictors.names[best],
        "direction": "lower" if differences[best] < 0 else "higher",
        "mean_present": values[is_positive].mean(),
        "mean_absent": values[~is_positive].mean(),
        "auroc": auroc,
        "low": low,
        "high": high,
        "p_value": min(1.0, test_count * compute_auroc_p_values(truth, scores, groups)[0]),
        "rows": len(truth),
    }
