"""`python -m benchmarks [CASE ...]` runs the usual cases, or the named ones, and writes runs/benchmarks/CASE.md."""

import compileall
import pkgutil
import sys
from importlib import import_module
from pathlib import Path

import torch

import xai_cli
from benchmarks.timing import DEVICE, Row

OUTPUT_DIRECTORY = Path("runs/benchmarks")
OPT_IN_CASES = ("compare_map_quality",)  # hours on two cores


def collect_cases():
    """Return the `CASES` of every module of this package, by name."""
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]) if module.name != "__main__"]
    modules = [import_module(f"benchmarks.{name}") for name in names]
    return {case.__name__: case for module in modules for case in getattr(module, "CASES", ())}


def format_row(row):
    if not isinstance(row, Row):
        return {name: f"{value:.3f}" if isinstance(value, float) else str(value) for name, value in row.items()}
    return {
        "Work": row.work,
        "Peer": row.peer,
        "Ours, s": f"{row.seconds:.3g}",
        "Peer, s": f"{row.peer_seconds:.3g}",
        "Ratio": f"{row.ratio:.2f}",
        "Target": f"{row.target:g}" + ", missed" * bool(row.ratio < row.target),
        "Peak MB": " / ".join(f"{peak:,.0f}" for peak in (row.megabytes, row.peer_megabytes) if peak),
        "Agreement": row.agreement,
    }


def main(names):
    cases = collect_cases()
    if unknown_names := set(names) - cases.keys():
        sys.exit(f"There is no case {unknown_names.pop()}. Choose from {', '.join(cases)}.")
    compileall.compile_dir(Path(xai_cli.__file__).parent, quiet=1)  # pip does so for the peers, but not for a checkout
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for name in names or [name for name in cases if name not in OPT_IN_CASES]:
        try:
            rows = [format_row(row) for row in cases[name]()]
        except (FileNotFoundError, ModuleNotFoundError) as error:
            print(f"{name}: skipped, since {error}\n")
            continue
        lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
        text = "".join(f"| {' | '.join(line)} |\n" for line in lines)
        (OUTPUT_DIRECTORY / f"{name}.md").write_text(text, encoding="utf-8")
        print(f"{name}, on {DEVICE} with {torch.get_num_threads()} threads\n{text}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
