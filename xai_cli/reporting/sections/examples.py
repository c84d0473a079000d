"""Single rows of a table: waterfalls, ranked grids, and the page's row picker."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from xai_cli.reporting.figure_settings import get_display_name
from xai_cli.reporting.formatting import VARIANTS, format_label_set, format_percent, format_term, truncate_text
from xai_cli.reporting.run_config import read_run_settings
from xai_cli.reporting.run_files import load_table
from xai_cli.reporting.section import Section, Topic, truncate_to_size
from xai_cli.storage.files import sanitize_filename
from xai_cli.storage.run_directory import Run
from xai_cli.storage.schemas import relevance as schemas
lazy from xai_cli.reporting.figure_files import save_figure
lazy from xai_cli.reporting.parallel import run_drawing_tasks
lazy from xai_cli.reporting.plots.grids import draw_ranked_grid
lazy from xai_cli.reporting.plots.waterfall import draw_waterfall

_MAX_LABEL_FIGURES = 3
_MAX_PICKER_ATTRIBUTES = 2000
_MAX_PICKER_VIEWS = 60
_MAX_TITLE_LENGTH = 70
_SPLIT_MARKS = {"train": "used in training", "unknown": "possibly used in training"}


@dataclass(frozen=True)
class _Example:
    """One explanation of examples.csv. `output` is its line of example_outputs.csv, which format 1 lacks."""

    row: str
    variant: str
    label: str
    attributes: np.ndarray
    texts: np.ndarray
    relevance: np.ndarray
    output: dict[str, Any]

    @property
    def row_title(self) -> str:
        mark = _SPLIT_MARKS.get(self.output.get("split", ""))
        return truncate_text(self.row, 60) + (f" ({mark})" if mark else "")

    @property
    def label_text(self) -> str:
        return "all labels" if self.variant == "v1" else format_label_set(self.label)

    @property
    def label_title(self) -> str:
        if len(self.label_text) > _MAX_TITLE_LENGTH and self.variant != "v3" and "|" in self.label:
            return f"{self.label.count('|') + 1} predicted labels"
        return truncate_text(self.label_text, _MAX_TITLE_LENGTH)

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame({"attribute": self.attributes, "relevance": self.relevance, "text": self.texts})


def has_references(run: Run) -> bool:
    """Return whether the run's relevance is measured against reference rows."""
    return "references" in run.record.get("lrp", {})


def _load_examples(run: Run) -> dict[str, list[_Example]]:
    """Return the explanations by row, with the rows of `lrp.plot` and each row's main explanation first."""
    if (frame := load_table(run, schemas.EXAMPLES.path)).empty:
        return {}
    width = frame["attribute"].nunique(dropna=False)
    keys = frame[["row", "variant", "label"]].iloc[::width].itertuples(index=False)
    attributes = frame["attribute"].iloc[:width].to_numpy()
    texts = frame["text"].fillna("").to_numpy().reshape(-1, width)
    relevance = np.nan_to_num(frame["relevance"].to_numpy(dtype=float).reshape(-1, width))
    outputs = load_table(run, schemas.EXAMPLE_OUTPUTS.path).to_dict("records") or [{}] * len(relevance)
    order = ("v3", "v2", "v4", "v1") if has_references(run) else ("v2", "v3", "v4", "v1")
    by_row: dict[str, list[_Example]] = {row: [] for row in run.record["lrp"].get("plot", [])}
    for (row, variant, label), *fields in zip(keys, texts, relevance, outputs, strict=True):
        by_row.setdefault(row, []).append(_Example(row, variant, label, attributes, *fields))

    def compute_sort_key(example: _Example) -> tuple[int, float]:
        return order.index(example.variant), -example.output.get("output", example.relevance.sum())

    return {row: sorted(examples, key=compute_sort_key) for row, examples in by_row.items() if examples}


def build_sections(run: Run) -> list[Section]:
    if not (by_row := _load_examples(run)):
        return []
    plotted = [
        (number, by_row[row]) for number, row in enumerate(run.record["lrp"].get("plot", []), 1) if row in by_row
    ]
    sections = []
    if plotted and has_references(run):
        text = (
            "The steps lead from the model's score for a typical row to its score for this one. Red values speak for "
            "the label and blue ones against it. A row's most likely labels are drawn. lrp.plot chooses the rows."
        )
        waterfalls = run_drawing_tasks([partial(_draw_waterfalls, run, items, number) for number, items in plotted])
        groups = {items[0].row_title: paths for (_, items), paths in zip(plotted, waterfalls, strict=True)}
        sections.append(
            Section("From typical to this row", text, figure_groups=groups, group_title="Row", topic=Topic.CASES)
        )
    rows = truncate_to_size(map(_build_picker_row, by_row.values()))
    text = (
        "Relevance is an attribute's share of the model's output for this row: red speaks for the explained labels, "
        f"and blue against them. This page holds {len(rows)} of the rows; the directory relevance/ has all of them."
    )
    data = {"rows": rows, "attributes": len(next(iter(by_row.values()))[0].attributes)}
    sections.append(Section("One row at a time", text, widget="rows", data=data, topic=Topic.CASES))
    if plotted:
        draws_all = not has_references(run) or bool(read_run_settings(run).get("lrp.variants"))
        grids = run_drawing_tasks(
            [partial(_draw_grids, run, items if draws_all else items[:1], number) for number, items in plotted]
        )
        sections.append(
            Section(
                "Ranked heatmaps",
                "The attributes of a row in the order of their relevance. lrp.plot chooses the rows.",
                figures=[paths[0] for paths in grids],
                collapsed_figures=[*paths[1:] for paths in grids],
                collapsed_title="The other variants",
                topic=Topic.CASES,
            )
        )
    return sections


def _format_stem(kind: str, number: int, example: _Example) -> str:
    return f"{kind}-{number}-{sanitize_filename(example.row, 30)}"


def _draw_waterfalls(run: Run, examples: list[_Example], number: int) -> list[Path]:
    paths = []
    by_label = [example for example in examples if example.variant == "v3"]
    for position, example in enumerate(by_label[:_MAX_LABEL_FIGURES], 1):
        output = example.output
        axes = draw_waterfall(
            example.to_frame(),
            output["base_value"],
            probability=output["probability"],
            outcome=None if pd.isna(output["outcome"]) else bool(output["outcome"]),
            title=f"Row {example.row_title}: {example.label_text}",
        )
        stem = f"{_format_stem('waterfall', number, example)}-{position}-{sanitize_filename(example.label, 30)}"
        paths.append(save_figure(axes, run, stem))
    return paths


def _draw_grids(run: Run, examples: list[_Example], number: int) -> list[Path]:
    paths = []
    label_position = 0
    for example in examples:
        stem = f"{_format_stem('ranking', number, example)}-{example.variant}"
        if example.variant == "v3":
            label_position += 1
            if label_position > _MAX_LABEL_FIGURES:
                continue
            stem += f"-{label_position}-{sanitize_filename(example.label_text, 30)}"
        title = f"Row {example.row_title}, {format_term(example.variant)}: {example.label_title}"
        axes = draw_ranked_grid(example.to_frame(), title=title, subtitle=f"Explains {VARIANTS[example.variant]}.")
        paths.append(save_figure(axes, run, stem))
    return paths


def _describe_outcome(example: _Example) -> str:
    if pd.isna(probability := example.output.get("probability", np.nan)):
        return ""
    outcome = {1: "; truly present", 0: "; truly absent"}.get(example.output["outcome"], "")
    return f" (probability {format_percent(probability)}{outcome})"


def _build_picker_row(examples: list[_Example]) -> dict[str, Any]:
    # Each of the other variants has one view at most, and V3's least likely labels are omitted.
    by_label = [example for example in examples if example.variant == "v3"]
    omitted = set(map(id, by_label[_MAX_PICKER_VIEWS - len(examples) + len(by_label) :]))
    examples = [example for example in examples if id(example) not in omitted]
    values = np.stack([example.relevance for example in examples])
    kept = np.sort(np.argsort(-np.abs(values).max(0))[:_MAX_PICKER_ATTRIBUTES])
    views = [
        {
            "name": f"{format_term(example.variant)}: {example.label_title}",
            "about": f"{format_term(example.variant)} explains {VARIANTS[example.variant]}",
            "labels": truncate_text(example.label_text, 600) + _describe_outcome(example),
            "values": [float(f"{value:.6g}") for value in relevance],
        }
        for example, relevance in zip(examples, values[:, kept].tolist(), strict=True)
    ]
    first = examples[0]
    return {
        "name": first.row_title,
        "attributes": [truncate_text(get_display_name(name), 120) for name in first.attributes[kept]],
        "texts": [truncate_text(text, 60) for text in first.texts[kept]],
        "views": views,
    }
