"""Paired differences of metrics, on the rows that two runs both held out."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy import special

from xai_cli.experiments.comparison.samples import load_samples, match_samples
from xai_cli.grouping import find_component_roots
from xai_cli.metrics.paired_differences import PairedDifference, compare_cell_means, compare_macro_auroc
from xai_cli.metrics.significance import find_significant
from xai_cli.reporting.run_files import find_file, load_table
from xai_cli.storage.held_out import HELD_OUT_FILE, HeldOutPredictions, read_held_out
from xai_cli.storage.run_directory import Run
from xai_cli.storage.schemas.training import PREDICTIONS

_LOSS_METRICS = ("hamming_loss", "brier_score")
_KEY_COLUMN_COUNT = 4  # of predictions.csv; the outputs follow


def build_metric_table(runs: Mapping[str, Run]) -> pd.DataFrame:
    """Compare each of `runs` with the first, and return the rows of `metrics.csv`.

    `verdict` is `better`, `worse` or `unclear`, and allows for the number of rows in the table.
    """
    (baseline_name, baseline), *others = runs.items()
    rows = []
    for name, run in others:
        row_count, differences = _compare_runs(baseline, run)
        keys = {"run": name, "baseline": baseline_name, "rows": row_count}
        rows += [keys | {"metric": metric} | difference._asdict() for metric, difference in differences.items()]
    table = pd.DataFrame(rows)
    if table.empty:
        return table
    is_loss = table["metric"].isin(_LOSS_METRICS)
    is_better = find_significant(table["p_lower"].where(is_loss, table["p_higher"]))
    is_worse = find_significant(table["p_higher"].where(is_loss, table["p_lower"]))
    table["verdict"] = np.select([is_better, is_worse], ["better", "worse"], "unclear")
    table["difference"] = table["value"] - table["baseline_value"]
    return table.drop(columns=["p_higher", "p_lower"])


def _compare_runs(baseline: Run, run: Run) -> tuple[int, dict[str, PairedDifference]]:
    """Return the number of shared held-out rows, and the differences by metric."""
    first = _load_predictions(baseline)
    second = _load_predictions(run)
    if first is None or second is None:
        return 0, {}
    first_samples = load_samples(baseline).iloc[first.indices]
    second_samples = load_samples(run).iloc[second.indices]
    first_rows, second_rows = match_samples(baseline, first_samples, run, second_samples)
    label_names = (baseline.record["labels"], run.record["labels"])
    shared_labels, first_columns, second_columns = np.intersect1d(*label_names, return_indices=True)
    first = first.select_cells(first_rows, first_columns)
    second = second.select_cells(second_rows, second_columns)
    truth = np.where(first.truth == second.truth, first.truth, np.nan)  # a label on which the data disagree is unknown
    row_count = int((~np.isnan(truth)).any(axis=1).sum())
    if not row_count:
        return 0, {}
    groups = _merge_groups(first_samples.iloc[first_rows], second_samples.iloc[second_rows])
    errors = [np.abs(predictions.predicted - truth) for predictions in (first, second)]
    has_same_classes = all(len(names) == len(shared_labels) for names in label_names)
    differences = {}
    if has_same_classes and baseline.record["task"] == run.record["task"] == "single-label":
        first_correct, second_correct = (1 - cells.max(axis=1, keepdims=True) for cells in errors)
        if not np.isnan(first_correct).all():
            differences["accuracy"] = compare_cell_means(first_correct, second_correct, groups)
    else:
        differences["hamming_loss"] = compare_cell_means(errors[0], errors[1], groups)
    if auroc_difference := compare_macro_auroc(truth, first.scores, second.scores, groups):
        differences["macro_auroc"] = auroc_difference
    if not any(np.isnan(each.log_odds).any() for each in (first, second)):
        first_losses, second_losses = (np.square(special.expit(each.log_odds) - truth) for each in (first, second))
        differences["brier_score"] = compare_cell_means(first_losses, second_losses, groups)
    return row_count, differences


def _merge_groups(first_samples: pd.DataFrame, second_samples: pd.DataFrame) -> np.ndarray:
    """Return patient indices in which two rows share a patient if they do so in either run."""
    row_indices = np.arange(len(first_samples))
    first, second = (
        pd.factorize(samples["group"])[0] if "group" in samples else row_indices
        for samples in (first_samples, second_samples)
    )
    return find_component_roots(2 * len(row_indices), first, second + len(row_indices))[first]


def _load_predictions(run: Run) -> HeldOutPredictions | None:
    if path := find_file(run, HELD_OUT_FILE):
        return read_held_out(path)
    return _parse_format_1_predictions(run) if run.record["format"] == 1 and run.has(PREDICTIONS.path) else None


def _parse_format_1_predictions(run: Run) -> HeldOutPredictions:
    table = load_table(run, PREDICTIONS.path)
    # Where the data has no test part, its validation part is held out.
    is_held_out = (
        ~table["split"].isin(["train", "val"])
        if table["split"].isin(["test", "new"]).any()
        else table["split"] == "val"
    )
    table = table[is_held_out & (table["actual"] != "?")]
    truth, predicted = (_parse_label_sets(table[column], run.record["labels"]) for column in ("actual", "predicted"))
    scores = table.iloc[:, _KEY_COLUMN_COUNT:].to_numpy(dtype=float)
    if run.record["task"] == "single-label" and scores.shape[1] > 1:
        scores = special.log_softmax(scores, axis=1)
    return HeldOutPredictions(
        table.index.to_numpy(), truth.astype(float), predicted, scores, np.full_like(scores, np.nan)
    )


def _parse_label_sets(texts: pd.Series, label_names: list[str]) -> np.ndarray:
    """Return (N, L) of bool from texts such as `a|b`."""
    delimited = "|" + texts.fillna("").astype("str") + "|"
    return np.column_stack([delimited.str.contains(f"|{name}|", regex=False) for name in label_names])
