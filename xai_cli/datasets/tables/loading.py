"""Load the `data` section of a config as one table, with the data's predefined split if it has one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa

from xai_cli.config.schema import Config
from xai_cli.datasets.splits import sample_indices
from xai_cli.datasets.tables import catalogue
from xai_cli.datasets.tables.arff_files import find_label_file
from xai_cli.datasets.tables.formats import read_raw_table
from xai_cli.datasets.tables.inference import infer_schema
from xai_cli.datasets.tables.raw import Cells, RawTable, to_arrow_text
from xai_cli.datasets.tables.table import Table
from xai_cli.errors import InputError, format_names
from xai_cli.grouping import encode_groups
from xai_cli.storage.files import hash_file

_KEY_DIGEST_LENGTH = 12


@dataclass
class TableData:
    table: Table
    names: np.ndarray  # unique row names: IDs, or row numbers from 0
    given_split: np.ndarray | None  # `train` or `test` for each row
    digests: dict[str, str]  # the SHA-256 digest of each file
    keys: np.ndarray  # each row's file digest and row index


def load_table(config: Config, expected: Mapping[str, bool] | None = None, as_sets: bool | None = None) -> TableData:
    """Load `data.name`, or `data.path` and `data.test_path`. `infer_schema` describes `expected` and `as_sets`."""
    data = config.data
    paths = catalogue.fetch_dataset(data.name) if data.name else [path for path in (data.path, data.test_path) if path]
    parts = [read_raw_table(path, data, config.limits) for path in paths]
    raw = parts[0]
    given_split = None
    if len(parts) > 1:
        raw = _concatenate_tables(*parts)
        given_split = np.repeat(np.array(["train", "test"], dtype=object), [len(part) for part in parts])
    if data.name:
        entry = catalogue.get_catalogue_entry(data.name)
        raw.labels = raw.names[-entry.shape[2] :]
        if entry.training_rows:
            given_split = np.full(len(raw), "test", dtype=object)
            given_split[entry.training_rows] = "train"
    if as_sets is None and config.model.task == "single-label" and not data.positive:
        as_sets = True
    table = infer_schema(raw, config, as_sets, expected)
    if data.none_label and table.label_names:
        _add_none_label(table, data.none_label)
    if raw.appended and given_split is not None:
        test_start = raw.appended[0]
        is_detected = data.group is None and not data.same_patients
        if table.groups is not None and is_detected and _is_row_numbering(table.groups, test_start):
            table.notes.append(f"{table.group_column!r} counts from the start in both files, so it names no patients.")
            table.groups = None
        if table.ids is not None and _is_row_numbering(table.ids, test_start):
            table.ids = given_split + " " + table.ids
    if table.groups is not None and encode_groups(table.groups, len(table)).max() + 1 < len(table):
        table.notes.append(f"Rows with the same {table.group_column!r} stay on one side of every split.")
    names = np.arange(len(table)).astype(str).astype(object) if table.ids is None else _deduplicate_names(table.ids)
    digests = _hash_files(paths, include_label_file=not data.name)
    prefixes = [f"{digest[:_KEY_DIGEST_LENGTH]}{data.sheet or ''}" for digest in digests.values()]
    keys = np.array(
        [f"{prefix}:{row}" for prefix, part in zip(prefixes, parts, strict=False) for row in range(len(part))],
        dtype=object,
    )
    if not data.sample or data.sample >= len(table):
        return TableData(table, names, given_split, digests, keys)
    rows = sample_indices(np.arange(len(table)), data.sample, config.seed)
    table.notes.append(f"This is a seeded sample of {len(rows):,} of the {len(table):,} rows.")
    given_split = None if given_split is None else given_split[rows]
    return TableData(table.select_rows(rows), names[rows], given_split, digests, keys[rows])


def _hash_files(paths: list[Path], include_label_file: bool) -> dict[str, str]:
    arff_paths = [path for path in paths if include_label_file and ".arff" in path.name.lower()]
    label_files = list(filter(None, map(find_label_file, arff_paths)))
    return {f"{index}:{path.name}": hash_file(path) for index, path in enumerate([*paths, *label_files[:1]])}


def _concatenate_tables(train: RawTable, test: RawTable) -> RawTable:
    """Append `test` to `train`, so that each column's type is inferred from both."""
    names = list(dict.fromkeys(train.names + test.names)) if train.absent_is_zero else train.names
    if not test.absent_is_zero and (absent := set(names) - set(test.names)):
        raise InputError(
            f"{test.path} lacks the columns {format_names(sorted(absent))} of {train.path.name}. Add them."
        )
    train_columns = dict(zip(train.names, train.columns, strict=True))
    test_columns = dict(zip(test.names, test.columns, strict=True))
    columns: list[Cells] = []
    for name in names:
        pair = [train_columns.get(name, np.zeros(len(train))), test_columns.get(name, np.zeros(len(test)))]
        if all(isinstance(cells, np.ndarray) for cells in pair):
            columns.append(np.concatenate(pair))
        else:
            columns.append(pa.chunked_array([*getattr(text, "chunks", [text]) for text in map(to_arrow_text, pair)]))
    return replace(
        train,
        names=names,
        columns=columns,
        labels=list(dict.fromkeys(train.labels + test.labels)),
        categories={
            name: values and values + test.categories.get(name, []) for name, values in train.categories.items()
        },
        column_errors=test.column_errors | train.column_errors,
        notes=train.notes + test.notes,
        appended=(len(train), test),
    )


def _is_row_numbering(ids: np.ndarray, test_start: int) -> bool:
    """Return whether both files number their rows from 0 or from 1, in any order."""
    parts = (ids[:test_start], ids[test_start:])
    return any(
        all(set(part) == {str(start + offset) for offset in range(len(part))} for part in parts) for start in (0, 1)
    )


def _add_none_label(table: Table, name: str) -> None:
    if name in table.label_names:
        raise InputError(f"data.none_label is {name!r}, which is a label already. Choose another name.")
    values = np.where((table.labels == 1).any(1), 0, 1 - table.labels.sum(1))  # NaN if any label is unknown
    table.label_names = [name, *table.label_names]
    table.labels = np.column_stack([values, table.labels]).astype(np.float32)


def _deduplicate_names(ids: np.ndarray) -> np.ndarray:
    """Name the second row with an ID `ID #2`, and so on."""
    last_numbers = {"": 0}
    existing = set(ids)
    names = []
    for name in ids:
        if name in last_numbers:
            numbers = count(last_numbers[name] + 1)
            last_numbers[name] = next(number for number in numbers if f"{name} #{number}".strip() not in existing)
            names.append(f"{name} #{last_numbers[name]}".strip())
        else:
            last_numbers[name] = 1
            names.append(name)
    return np.array(names, dtype=object)
