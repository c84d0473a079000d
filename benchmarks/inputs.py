"""The benchmarks' inputs: real data from XAI_DATA_DIR, and stand-ins for sizes that it lacks."""

import os
import sys
import tempfile
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from PIL import Image
from pyarrow import Table, csv

from xai_cli.commands.runner import run_command
from xai_cli.config.loader import load_config
from xai_cli.datasets.tables.loading import load_table

XAI = Path(sys.executable).with_name("xai")
MEDIAMILL_ROWS = 43_907
_scratch = tempfile.TemporaryDirectory(prefix="xai-bench-")
SCRATCH = Path(_scratch.name)


def locate_data(name):
    path = Path(os.environ.get("XAI_DATA_DIR", "data")).absolute() / name
    if not path.exists():
        raise FileNotFoundError(f"{name} is not under XAI_DATA_DIR")
    return path


def load_matrices(*settings):
    """Inputs with NaN for missing cells, labels, and the data's own split."""
    data = load_table(load_config(settings))
    return np.column_stack([column.values for column in data.table.columns]), data.table.labels, data.given_split


@cache
def generate_mediamill_table(rows):
    """An ARFF of the mediamill sample's rows, drawn again and again with a little noise."""
    locate_data("rumdr/mediamill-sample.arff.gz")
    x, labels, _ = load_matrices("data.name=mediamill-sample")
    generator = np.random.default_rng(0)
    drawn = generator.integers(len(x), size=rows)
    noisy = (x[drawn] + 0.2 * x.std(0) * generator.standard_normal((rows, x.shape[1]))).round(6)
    frame = pd.concat(
        [pd.DataFrame(noisy).add_prefix("a"), pd.DataFrame(labels[drawn], dtype="i1").add_prefix("l")], axis=1
    )
    header = [f"@attribute {name} {'numeric' if name[0] == 'a' else '{0,1}'}" for name in frame]
    path = SCRATCH / f"mediamill-like-{rows}.arff"
    with path.open("wb") as file:
        file.write("\n".join(["@relation 'stand-in: -C -101'", *header, "@data\n"]).encode())
        csv.write_csv(Table.from_pandas(frame), file, csv.WriteOptions(include_header=False))
    return path


@cache
def generate_xray_set(count):
    """Class folders of tb-india's X-rays; beyond its 155, copies that are turned and shifted."""
    files, generator = sorted(locate_data("images/tb-india/images").glob("*/*")), np.random.default_rng(0)
    files, directory = [files[n] for n in generator.permutation(len(files))], SCRATCH / f"xrays-{count}"
    for number in range(count):
        file = files[number % len(files)]
        image = Image.open(file)
        if number >= len(files):
            image = image.rotate(generator.uniform(-8, 8), translate=tuple(generator.integers(-9, 10, 2).tolist()))
        (directory / file.parent.name).mkdir(parents=True, exist_ok=True)
        image.save(directory / file.parent.name / f"{number}.jpg", quality=90)
    return directory


def create_directory(name):
    return Path(tempfile.mkdtemp(prefix=name, dir=SCRATCH))


def run_xai(command, *settings, source=None):
    """Run `command` in this process, without its report, and return the run."""
    with patch("xai_cli.commands.runner.render_report"):
        return run_command(command, load_config([*settings, f"out={create_directory('runs')}"], source))
