"""Result tables. Text cells are escaped so that a spreadsheet displays them and never evaluates them."""

import re
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import TextIO

import pandas as pd
import pyarrow as pa
from pyarrow import compute, csv

from xai_cli.storage.files import count_cpus, write_atomically

# A leading apostrophe makes a cell text. Cells that start with apostrophes get one more, so it is reversible.
_FORMULA = r"'*(?:[=@\t\r]|[+-].*[^\d.].*)"
_ROW_ID_COLUMNS = ("row", "row_a", "row_b")
_TEXT_COLUMNS = (*_ROW_ID_COLUMNS, "label", "file", "class", "predicted", "attribute", "name", "category", "text")
_CELLS_PER_TASK = 2**18


def _escape_formulas(column: pa.ChunkedArray | pa.Array) -> pa.ChunkedArray | pa.Array:
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        return compute.replace_substring_regex(column, f"(?s)^({_FORMULA})", r"'\1")
    return column


def _encode_csv(table: pa.Table, header: bool) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    csv.write_csv(table, sink, csv.WriteOptions(include_header=header))
    return sink.getvalue()


@contextmanager
def open_table_writer(path: Path) -> Generator[Callable[[pd.DataFrame], None]]:
    """Yield a function that appends a data frame to the CSV file at `path`, which is written atomically."""
    with write_atomically(path) as temporary, temporary.open("wb") as file, ThreadPoolExecutor(count_cpus()) as pool:
        pending: Iterable[pa.Buffer] = ()

        def append_rows(frame: pd.DataFrame) -> None:
            nonlocal pending
            names = _escape_formulas(pa.array(list(frame.columns), pa.string())).to_pylist()
            table = pa.table(
                [_escape_formulas(pa.array(column, from_pandas=True)) for _, column in frame.items()], names=names
            )
            if file.tell() == 0:
                file.write(_encode_csv(table.slice(0, 0), header=True))
            row_count = max(1, _CELLS_PER_TASK // len(names))
            blocks = [table.slice(start, row_count) for start in range(0, len(table), row_count)]
            file.writelines(pending)
            # Formatting floats dominates the time. Arrow does it without the interpreter lock, as the caller works.
            pending = pool.map(lambda block: _encode_csv(block, header=False), blocks)

        yield append_rows
        file.writelines(pending)


def write_table(path: Path, frame: pd.DataFrame) -> None:
    """Write `frame` without its index. A table with a schema is written by `TableSchema.write_frame`."""
    with open_table_writer(path) as append_rows:
        append_rows(frame)


def read_table(path: Path) -> pd.DataFrame:
    """Read a table from `write_table`. Quoted columns stay text, so the ID 007 is not read as 7."""
    with path.open(encoding="utf-8", newline="") as file:
        header = _read_quoted_cells(file)
        first_row = _read_quoted_cells(file)
    text_dtypes = {
        index: "str"
        for index, (name, cell) in enumerate(zip_longest(header, first_row, fillvalue=""))
        if cell.startswith('"') or name.strip('"') in (_ROW_ID_COLUMNS if cell else _TEXT_COLUMNS)
    }
    frame = pd.read_csv(path, dtype=text_dtypes, keep_default_na=False, na_values=[""], skip_blank_lines=False)
    for name in frame.select_dtypes("str"):
        frame[name] = frame[name].str.replace(f"(?s)^'({_FORMULA})", r"\1", regex=True)
    return frame.rename(columns=lambda name: re.sub(f"(?s)^'({_FORMULA})", r"\1", name))


def _read_quoted_cells(file: TextIO) -> list[str]:
    """Return the cells of the next row, including their quotes."""
    row = file.readline()
    while row.count('"') % 2 and (next_line := file.readline()):
        row += next_line
    return re.findall(r',((?:"[^"]*")+|[^,\n]*)', "," + row)


def escape_reserved_columns(reserved: Iterable[str], names: Iterable[str]) -> list[str]:
    """Return `names` as headers that differ from the `reserved` ones: `row` becomes `row (attribute)`."""
    reserved = set(reserved)
    names = list(names)
    taken = reserved | set(names)
    headers = []
    for name in names:
        if name in reserved:
            while name in taken:
                name += " (attribute)"
        headers.append(name)
    return headers
