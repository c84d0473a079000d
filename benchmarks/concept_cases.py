"""The solver beside scikit-learn, nmf-torch and Overcomplete, and ECLAD beside its naive form."""

import contextlib
import io
import warnings
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from matplotlib import pyplot
from sklearn.cluster import MiniBatchKMeans
from sklearn.decomposition import NMF
from torch.nn import functional
lazy from nmf import run_nmf

from benchmarks.inputs import create_directory, generate_xray_set, locate_data
from benchmarks.timing import DEVICE, Row, measure_interleaved, read_clock
from xai_cli import factorize
from xai_cli.concepts.eclad import Eclad
from xai_cli.config.loader import load_config
from xai_cli.pipeline.concept_problem import build_concept_problem, build_split_model, require_images
from xai_cli.pipeline.preparation import prepare_dataset
from xai_cli.storage.run_directory import create_run

ERROR_TOLERANCE = 1.001
ITERATION_COUNTS = (10, 15, 20, 30, 45, 70, 100)  # nmf-torch fails below 10


def prepare_vgg(path):
    """Return VGG-16's split model and concept problem for the images at `path`."""
    with create_run(create_directory("run"), "bench", "bench", "", 0) as run:
        config = load_config([f"data.path={path}", "model.name=vgg16.tv_in1k"])
        experiment = require_images(prepare_dataset(config, run))
    return build_split_model(experiment), build_concept_problem(experiment, experiment.dataset.split)


def compute_error(x, weights, topics):
    weights = torch.as_tensor(weights).to(x)
    topics = torch.as_tensor(topics).to(x)
    blocks = zip(x.split(8192), weights.split(8192), strict=True)
    residual = sum(float((block - part @ topics).double().square().sum()) for block, part in blocks)
    return (residual / float(x.norm(dim=1).double().square().sum())) ** 0.5


def run_sklearn(x, k, iteration_count):
    model = NMF(k, init="nndsvd", solver="cd", max_iter=iteration_count, tol=1e-12, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        return model.fit_transform(x.cpu().numpy()), model.components_


def run_nmf_torch(x, k, iteration_count):
    with contextlib.redirect_stdout(io.StringIO()):
        return run_nmf(x, k, algo="hals", tol=1e-12, batch_max_iter=iteration_count, use_gpu=x.is_cuda)[:2]


def run_overcomplete(x, k, iteration_count):
    with patch("matplotlib.cm.get_cmap", pyplot.get_cmap, create=True):  # Overcomplete's import calls this removed name
        from overcomplete.optimization import NMF as OvercompleteNMF
    torch.manual_seed(0)
    return OvercompleteNMF(k, device=str(x.device), tol=1e-12, solver="hals").fit(x, max_iter=iteration_count)


PEERS = {
    "scikit-learn": (run_sklearn, (5, *ITERATION_COUNTS)),
    "nmf-torch": (run_nmf_torch, ITERATION_COUNTS),
    "Overcomplete": (run_overcomplete, (5, *ITERATION_COUNTS)),
}


def measure_factorization():
    """Each peer gets the fewest iterations that bring it within 0.1% of our error, and the fastest is timed."""
    model, problem = prepare_vgg(locate_data("images/tbx11k-lesions/labels.csv"))
    indices = np.arange(len(problem.labels))
    model.extractor.extract_missing(model.feature_names, indices)
    x = model.load_activations(indices).flatten(0, 2)
    for k in (3, 10, 25):
        result = factorize(x, k)
        our_error = compute_error(x, result.weights, result.topics)
        trials = []
        for name, (run_peer, iteration_counts) in PEERS.items():
            for iteration_count in iteration_counts:
                start = read_clock()
                factors = run_peer(x, k, iteration_count)
                seconds = read_clock() - start
                error = compute_error(x, *factors)
                is_outrun = any(not has_failed and other < seconds for has_failed, other, *_ in trials)
                if error <= our_error * ERROR_TOLERANCE or is_outrun:
                    break
            trials.append(
                (error > our_error * ERROR_TOLERANCE, seconds, name, error, partial(run_peer, x, k, iteration_count))
            )
        assert our_error <= min(trial[3] for trial in trials) * ERROR_TOLERANCE
        _, _, name, error, run_fastest = min(trials)
        times = measure_interleaved(partial(factorize, x, k), run_fastest, rounds=2)
        yield Row(f"NMF, {len(x):,} × 512, K = {k}", name, 20, *times, f"error {our_error:.4f} against {error:.4f}")


def measure_eclad():
    model, problem = prepare_vgg(generate_xray_set(50))
    extractor = model.extractor
    indices = np.arange(len(problem.labels))
    names = Eclad.list_features(model)
    extractor.extract_missing(names, indices)

    def compute_descriptors(index):
        grids = (extractor.load_features(name, index[None]).permute(0, 3, 1, 2) for name in names)
        resized = [functional.interpolate(grid, extractor.image_size, mode="bilinear") for grid in grids]
        return torch.cat([layer.permute(0, 2, 3, 1) for layer in resized], 3).flatten(0, 2)

    def assign_naively(centroids):
        offsets = centroids.square().sum(1) / 2
        return torch.stack([(compute_descriptors(index) @ centroids.T - offsets).argmax(1) for index in indices])

    def run_naive():
        sample = [compute_descriptors(index)[torch.randint(224**2, (8000 // len(indices),))] for index in indices]
        clusters = MiniBatchKMeans(10, n_init=1, random_state=0).fit(torch.cat(sample).cpu().numpy())
        return assign_naively(torch.from_numpy(clusters.cluster_centers_).to(DEVICE))

    def run_ours():
        concepts = Eclad.fit(model, problem, indices, 10)
        return concepts.directions, torch.cat(
            [concepts.assign_pixels(batch) for batch in concepts.iter_batches(indices)]
        )

    centroids, assignments = run_ours()
    agreement = float((assign_naively(centroids) == assignments.flatten(1)).float().mean())
    assert agreement > 0.999
    times = measure_interleaved(run_ours, run_naive, rounds=1)
    yield Row("ECLAD, fitting and masks, 50 images", "resizing every channel", 5, *times, f"{agreement:.2%} of pixels")


CASES = [measure_factorization, measure_eclad]
