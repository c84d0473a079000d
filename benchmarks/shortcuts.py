"""Whether default concepts find a planted shortcut, and whether removing them undoes it. Nothing here is timed."""

import json
from functools import cache

import numpy as np
import pandas as pd
import torch
from PIL import Image
from safetensors.numpy import load_file
from sklearn.metrics import roc_auc_score

from benchmarks.inputs import create_directory, locate_data, run_xai
from xai_cli.config.loader import load_config
from xai_cli.experiments.marker import ARTIFACTS
from xai_cli.pipeline.concept_problem import list_required_features, require_images
from xai_cli.pipeline.preparation import prepare_dataset
from xai_cli.storage.run_directory import create_run

MARKED_CLASSES = {"tb-india": "tb", "mpox": "mpox"}
SEEDS = (0, 1, 2)
RATE = 0.9
OTHER_RATE = 0.05
# Pixel checks and figures do not affect the concepts or their ranking.
QUIET = ("concepts.heatmaps=0", "concepts.pixel_images=0")


@cache
def write_variant(name, artifact):
    """Return the paths of the images of set `name`, each with `artifact` if it is not None."""
    paths = [
        locate_data(f"images/{name}") / file for file in pd.read_csv(locate_data(f"images/{name}/labels.csv"))["file"]
    ]
    if artifact is None:
        return np.array(paths)
    directory = create_directory(f"{name}-{artifact}")
    for index, path in enumerate(paths):
        image = Image.open(path).convert("RGB")
        ARTIFACTS[artifact](image, np.random.default_rng(index))
        image.save(directory / f"{index}.png", compress_level=1)
    return np.array([directory / f"{index}.png" for index in range(len(paths))])


def write_manifest(name, manifest, artifact, is_marked):
    """Return the setting that names the rows of `manifest`, with `artifact` where `is_marked`."""
    files = np.where(
        is_marked, write_variant(name, artifact)[manifest.index], write_variant(name, None)[manifest.index]
    )
    manifest.assign(file=files).to_csv(path := create_directory("manifest") / "labels.csv", index=False)
    return f"data.path={path}"


@cache
def load_pooled_features(name, artifact):
    """Return the backbone's output for every image of a variant."""
    data = write_manifest(name, pd.read_csv(locate_data(f"images/{name}/labels.csv")), artifact, True)
    with create_run(create_directory("run"), "bench", "bench", "", 0) as run, torch.no_grad():
        experiment = require_images(prepare_dataset(load_config([data]), run))
        experiment.models.extract_features(list_required_features(experiment))
        return (
            experiment.models.get_extractor().load_features("output", np.arange(len(experiment.dataset))).cpu().numpy()
        )


def predict_classes(run, features):
    """Apply the run's saved head, as a user of plain PyTorch would."""
    weights = load_file(run / "model" / "weights.safetensors")
    classes = np.array(json.loads((run / "run.json").read_bytes())["labels"])
    return classes[(features @ weights["head.weight"][0].T + weights["head.bias"][0]).argmax(1)]


def measure_case(name, artifact, seed, manifest, clean_run):
    """Plant `artifact`, find it, and remove the concepts that detect it in the training images."""
    is_test = (manifest["split"] == "test").to_numpy()
    is_class = (manifest["class"] == MARKED_CLASSES[name]).to_numpy()
    draws = np.random.default_rng([seed, 1]).random(len(manifest))
    is_marked = draws < np.where(is_class, RATE, OTHER_RATE)
    is_reversed = draws < np.where(is_class, OTHER_RATE, RATE)
    concept_run = run_xai(
        "extract-concepts", write_manifest(name, manifest, artifact, is_marked), f"seed={seed}", *QUIET
    ).path
    ranked = pd.read_csv(concept_run / "concepts.csv").sort_values("rank")["concept"].tolist()
    scores = pd.read_csv(concept_run / "scores.csv")
    test_aurocs, training_aurocs = (
        pd.Series({number: roc_auc_score(is_marked[rows], scores[f"concept_{number}"][rows]) for number in ranked})
        for rows in (is_test, ~is_test)
    )
    # This stands in for a user who recognises the artefact among the concepts' examples. A border is often
    # found as the concept that it covers, whose AUROC is near 0.
    removed = (training_aurocs - 0.5).abs().idxmax()
    corrected_run = run_xai(
        "remove-concepts", f"concepts.remove={removed}", "concepts.pixel_images=16", source=concept_run
    ).path
    row = {"data": name, "artefact": artifact, "seed": seed, "k": len(ranked), "top two": test_aurocs[ranked[:2]].max()}
    row["top two, either sign"] = 0.5 + (test_aurocs[ranked[:2]] - 0.5).abs().max()
    row |= {"any": test_aurocs.max(), "removed rank": ranked.index(removed) + 1}
    for variant, mask in (("reversed", is_reversed[:, None]), ("unmarked", False)):
        features = np.where(mask, load_pooled_features(name, artifact), load_pooled_features(name, None))
        for model, run in (("clean", clean_run), ("before", concept_run), ("after", corrected_run)):
            row[f"{variant} {model}"] = float((predict_classes(run, features) == manifest["class"])[is_test].mean())
    return row


def measure_planted_shortcuts(seeds=SEEDS):
    """A text marker, a tint and a border on 90% of one class and 5% of the other, with the default backbone."""
    for seed in seeds:
        for name in MARKED_CLASSES:
            path = locate_data(f"images/{name}/labels.csv")
            clean_run = run_xai("train-ml", f"data.path={path}", f"seed={seed}").path
            manifest = pd.read_csv(path).assign(split=pd.read_csv(clean_run / "samples.csv")["split"])
            for artifact in ("text", "tint", "border"):
                yield measure_case(name, artifact, seed, manifest, clean_run)


def measure_default_concepts(seeds=SEEDS):
    """Predictions kept and stability, with nothing planted."""
    for seed in seeds:
        for name in (*MARKED_CLASSES, "voc7"):
            run = run_xai(
                "extract-concepts", f"data.path={locate_data(f'images/{name}/labels.csv')}", f"seed={seed}", *QUIET
            ).path
            metrics = pd.read_csv(run / "metrics.csv", index_col="metric")["value"]
            names = ["predictions_kept", "predictions_kept_without_evidence", "stability"]
            yield {"data": name, "seed": seed, "k": len(pd.read_csv(run / "concepts.csv")), **metrics[names]}


CASES = [measure_planted_shortcuts, measure_default_concepts]
