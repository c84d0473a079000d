"""`xai data list` and `xai data info`."""

import json
from collections import Counter
from typing import Any

import numpy as np
lazy import pandas as pd

from xai_cli.config.schema import Config
from xai_cli.console import print_message, print_table
from xai_cli.datasets.images.layouts import is_image_data
from xai_cli.datasets.tables.catalogue import CATALOGUE, locate_dataset
from xai_cli.errors import format_names
lazy from xai_cli.datasets.images.data_check import check_data
lazy from xai_cli.datasets.images.loading import load_images
lazy from xai_cli.datasets.tables.loading import load_table
lazy from xai_cli.datasets.tables.table import Column
lazy from xai_cli.grouping import encode_groups
lazy from xai_cli.reporting.sections.data_check import describe_data_check

_MAX_LISTED_CATEGORIES = 6

type Info = dict[str, Any]


def print_catalogue() -> None:
    """Print each catalogue data set with its shape, availability and credit."""
    for name, entry in CATALOGUE.items():
        state = "here" if locate_dataset(name) else "to download" if entry.url else "absent"
        print(f"{name:<18}{' x '.join(map(str, entry.shape)):<20}{state:<13}{entry.credit}")
    print_message("Sizes are objects x attributes x labels. Download one with `xai data fetch NAME`.")


def print_info(config: Config, as_json: bool) -> None:
    """Print how the data of `config` is interpreted: to standard output as JSON, or else to standard error."""
    info = _describe_images(config) if is_image_data(config) else _describe_table(config)
    if as_json:
        print(json.dumps(info, indent=1))
        return
    print_table(["column", "type", "missing", "summary"], [list(map(str, row.values())) for row in info["columns"]])
    counts = {name: value for name, value in info.items() if isinstance(value, int | float)}
    print_message(", ".join(f"{name}: {value:,.6g}" for name, value in counts.items()))
    for note in info["notes"]:
        print_message(f"Note: {note}")
    for sentence in info.get("findings", ()):
        print_message(f"Data check: {sentence}", "bold")
    if not info["labels"]:
        print_message(
            "No labels were found. Name a table's with data.labels=[a,b], or give images one directory for each class."
        )


def _create_row(name: str, column_type: str, summary: str = "", missing_count: int = 0) -> Info:
    return {"name": name, "type": column_type, "missing": int(missing_count), "summary": summary}


def _count_samples(labels: np.ndarray, groups: np.ndarray | None, given_split: np.ndarray | None) -> Info:
    patient_count = len(np.unique(encode_groups(groups, len(labels))))
    split_counts = {} if given_split is None else dict(sorted(Counter(map(str, given_split)).items()))
    return {"objects": len(labels), "patients": patient_count} | split_counts


def _count_labels(names: list[str], labels: np.ndarray) -> Info:
    return {"labels": len(names), "label_names": names, "cardinality": float((labels == 1).sum(1).mean())}


def _describe_labels(names: list[str], labels: np.ndarray) -> list[Info]:
    return [
        _create_row(name, "label", f"{(values == 1).sum():,} present", np.isnan(values).sum())
        for name, values in zip(names, labels.T, strict=True)
    ]


def _describe_cohorts(cohorts: pd.DataFrame) -> list[Info]:
    rows = []
    for name, cohort in cohorts.items():
        counts = [f"{value}: {count:,}" for value, count in cohort.value_counts(sort=False).items()]
        rows.append(_create_row(str(name), "cohort", ", ".join(counts)))
    return rows


def _describe_attribute(column: Column) -> Info:
    values = column.values[~np.isnan(column.values)]
    if column.categories is not None:
        summary = format_names(column.categories, _MAX_LISTED_CATEGORIES)
    else:
        summary = f"{values.min():.6g} to {values.max():.6g}, mean {values.mean():.6g}" if len(values) else ""
    if not len(values) or values.min() == values.max():
        summary += " (constant or empty, so not learnt from)"
    column_type = "numeric" if column.categories is None else "nominal"
    return _create_row(column.name, column_type, summary, len(column.values) - len(values))


def _describe_table(config: Config) -> Info:
    loaded = load_table(config)
    table = loaded.table
    attributes = list(map(_describe_attribute, table.columns))
    unused = [_create_row(name, "unused", reason) for name, reason in table.unused.items()]
    # Attributes are counted as the file has them: an ID column is one, unless the config excludes it.
    attribute_count = len(attributes) + sum(reason not in ("dropped", "the ID") for reason in table.unused.values())
    return {
        **_count_samples(table.labels, table.groups, loaded.given_split),
        "attributes": attribute_count,
        "missing": sum(row["missing"] for row in attributes),
        **_count_labels(table.label_names, table.labels),
        "columns": attributes
        + unused
        + _describe_cohorts(table.cohorts)
        + _describe_labels(table.label_names, table.labels),
        "notes": table.notes,
    }


def _describe_images(config: Config) -> Info:
    images = load_images(config)
    checks = check_data(images)
    described_names = {*images.label_names, *images.cohorts.columns}
    columns = [
        _create_row(name, role)
        for name, role in images.column_roles.items()
        if name not in described_names or role not in ("labels", "cohort")
    ]
    return {
        **_count_samples(images.labels, images.patients, images.given_split),
        "masks": sum(mask is not None for mask in images.masks),
        **_count_labels(images.label_names, images.labels),
        "formats": dict(Counter(images.file_formats)),
        "manifests": list(map(str, images.manifest_files)),
        "columns": columns + _describe_cohorts(images.cohorts) + _describe_labels(images.label_names, images.labels),
        "notes": images.notes,
        "findings": describe_data_check(checks),
        "data_check": json.loads(checks.to_json(orient="records")),
    }
