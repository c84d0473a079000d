"""Whole processes, beside the scripts that a user of the peers would write."""

import compileall
import io
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from safetensors.numpy import load_file

from benchmarks.inputs import MEDIAMILL_ROWS, XAI, create_directory, generate_mediamill_table, generate_xray_set
from benchmarks.lrp_cases import check_agreement
from benchmarks.timing import Row, run_process

PEER_DIRECTORY = Path(__file__).with_name("peers")
FIRST_RELEASE = "ce6f2de"


class CommandResult(NamedTuple):
    run_directory: Path
    cost: tuple[float, float]  # seconds and peak MB


def measure_medians(*contenders, rounds=3):
    """Return the median seconds and peak MB of each contender. They take turns."""
    return np.median([[contender() for contender in contenders] for _ in range(rounds)], 0)


def build_row(work, peer, target, cost, peer_cost, agreement):
    return Row(work, peer, target, cost[0], peer_cost[0], agreement, cost[1], peer_cost[1])


def run_command(command, *arguments, cache_directory=None):
    output_directory = create_directory("run")
    environment = {"XAI_CACHE_DIR": str(cache_directory or create_directory("cache"))}
    cost = run_process([XAI, command, *arguments, f"out={output_directory}"], environment)
    return CommandResult(next(output_directory.iterdir()), cost)


def measure_help():
    costs = measure_medians(
        lambda: run_process([XAI, "--help"]), lambda: run_process([sys.executable, "-c", "import torch"]), rounds=5
    )
    yield build_row("`xai --help`", "`import torch`", 8, *costs, "")


def measure_explain_command():
    path = generate_mediamill_table(MEDIAMILL_ROWS)
    peer_directory = create_directory("peer")
    trained = run_command("train-ml", f"data.path={path}", "model.name=paper-mlp", "train.epochs=2").run_directory
    results = []

    def run_explain():
        results.append(run_command("explain-lrp", "--from", trained, "lrp.rule=epsilon"))
        return results[-1].cost

    peer_command = [sys.executable, PEER_DIRECTORY / "zennit_script.py", trained, path, peer_directory]
    costs = measure_medians(run_explain, lambda: run_process(peer_command))
    for variant in ("v1", "v2", "v3", "v4"):
        actual = pd.read_csv(results[0].run_directory / "relevance" / f"{variant}.csv", index_col=[0, 1])
        actual, expected = actual.align(pd.read_csv(peer_directory / f"{variant}.csv", index_col=[0, 1]), "inner", 0)
        assert len(actual) > 10_000
        agreement = check_agreement(torch.tensor(actual.to_numpy()), torch.tensor(expected.to_numpy()), 1e-3)
    work = f"`explain-lrp` under ε, whole process, {MEDIAMILL_ROWS:,} rows"
    yield build_row(work, "liac-arff, Zennit, pandas", 3, *costs, agreement)


def measure_perturb_command():
    """Beside version 0.1.0, which is taken from the git history. Both versions test that version's model."""
    directory = create_directory("release")
    archive = subprocess.check_output(["git", "archive", FIRST_RELEASE], cwd=PEER_DIRECTORY.parents[1])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(directory)
    compileall.compile_dir(directory / "xai_cli", quiet=1)

    def run_release(command, *arguments):
        output_directory = create_directory("run")
        words = [sys.executable, "-P", "-m", "xai_cli", command, *arguments, f"out={output_directory}"]
        cost = run_process(words, {"PYTHONPATH": str(directory)})
        return CommandResult(next(output_directory.iterdir()), cost)

    trained = run_release("train-ml", f"data.path={generate_mediamill_table(MEDIAMILL_ROWS)}", "train.epochs=5")
    results = [run("perturb-eval", "--from", trained.run_directory) for run in (run_command, run_release)]
    actual, expected = (pd.read_csv(result.run_directory / "perturbation.csv")["flip_rate"] for result in results)
    error = (actual - expected).abs().max()
    assert error < 0.002, error  # the random draws may differ
    work = f"`perturb-eval`, whole process, {MEDIAMILL_ROWS:,} rows"
    yield build_row(work, "Version 0.1.0", 3, *(result.cost for result in results), f"flip rates within {error:.0e}")


def measure_concepts_command():
    image_directory = generate_xray_set(100)
    peer_directory = create_directory("peer")
    cache_directory = create_directory("cache")
    settings = (
        "model.name=vgg16.tv_in1k",
        "concepts.supervision=none",
        "concepts.pixel_images=0",
        "concepts.heatmaps=all",
    )
    for k, condition, target in ((3, "cold cache", 2), (4, "a new K", 5)):
        arguments = f"data.path={image_directory}", f"concepts.k={k}", *settings
        result = run_command("extract-concepts", *arguments, cache_directory=cache_directory)
        peer_cost = run_process([sys.executable, PEER_DIRECTORY / "dff_script.py", image_directory, k, peer_directory])
        topics = load_file(result.run_directory / "model" / "concepts-nmfx.safetensors")["directions"]
        peer_topics = np.load(peer_directory / "topics.npy")
        cosine = (topics @ peer_topics.T / np.linalg.norm(peer_topics, axis=1)).max(1).mean()
        assert cosine > 0.8, cosine  # `xai` fits on the training images alone, and the peer starts at random
        work = f"`extract-concepts`, whole process, 100 images, VGG-16, {condition}"
        yield build_row(work, "grad-cam's DFF", target, result.cost, peer_cost, f"topics at cosine {cosine:.2f}")


CASES = [measure_help, measure_explain_command, measure_perturb_command, measure_concepts_command]
