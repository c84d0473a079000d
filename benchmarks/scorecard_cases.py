"""The scorecard's speed beside Quantus."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import nn
lazy import quantus

from benchmarks.map_quality import DEFAULT_NETWORK, open_experiment
from benchmarks.timing import DEVICE, Row, measure_interleaved
from xai_cli.attribution.image_methods import build_baseline
from xai_cli.metrics.imputation import impute_pixels
from xai_cli.metrics.saliency import REMOVED_FRACTIONS, TargetedImages
from xai_cli.metrics.scorecard import Scorecard


class GreyInput(nn.Module):
    """Quantus's ROAD indexes out of range for three channels, so both sides get one-channel X-rays."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        return self.model(images.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last))


def compare_with_quantus(image_count=4, rounds=1):
    """The same maps of ResNet-18 on X-rays, scored by both."""
    with open_experiment(DEFAULT_NETWORK, "tb-india") as experiment:
        model = GreyInput(experiment.models.get_module(0)).eval()
        images = experiment.models.load_inputs(0, np.flatnonzero(experiment.dataset.split.held_out)[:image_count])
        batch = TargetedImages.from_predictions(model, images[:, :1].contiguous(), "single-label")
        compute_maps = build_baseline("integrated-gradients", model, batch.images, torch.zeros(()), steps=1)
        maps = build_baseline("smoothgrad", model, batch.images, torch.zeros(()), 2)(batch.images, batch.target_weights)
        options = {"normalise": False, "disable_warnings": True}
        data = {"model": model, "x_batch": batch.images.cpu().numpy(), "device": str(DEVICE), "channel_first": True}
        data["y_batch"] = batch.target_weights.argmax(1).cpu().numpy()
        peer_maps = maps[:, None].cpu().numpy()
        yield _compare_srg(batch, maps, data | {"a_batch": peer_maps}, options, rounds)
        yield _compare_road(batch, maps, data, options, rounds)
        yield from _compare_randomization(batch, compute_maps, data, options, rounds)


def _compare_srg(batch, maps, data, options, rounds):
    grid = 7
    counts = np.round(np.multiply(REMOVED_FRACTIONS, grid**2)).astype(int)
    results = {}

    def run_ours():
        results["ours"] = batch.measure_srg(maps, torch.zeros(()), grid).cpu().numpy()

    def run_peer():
        settings = {"patch_size": maps.shape[-1] // grid, "regions_evaluation": counts[-1], "perturb_baseline": 0.0}
        most_first, least_first = (
            quantus.RegionPerturbation(order=order, **settings, **options)(**data) for order in ("morf", "lerf")
        )
        results["peer"] = np.subtract(most_first, least_first)[:, counts - 1].mean(1)

    seconds = measure_interleaved(run_ours, run_peer, rounds=rounds)
    agreement = f"within {np.abs(results['ours'] - results['peer']).max():.0e}"
    return Row("SRG on 7 × 7 patches", "Quantus RegionPerturbation, which scores every step", 5, *seconds, agreement)


def _compare_road(batch, maps, data, options, rounds):
    percentages = [100 * fraction for fraction in REMOVED_FRACTIONS]

    def run_peer():
        for ranked_maps in (maps, maps.max() - maps):  # Quantus refuses maps that are negative everywhere
            quantus.ROAD(percentages, **options)(**data, a_batch=ranked_maps[:, None].cpu().numpy())

    seconds = measure_interleaved(lambda: batch.measure_road(maps), run_peer, rounds=rounds)
    is_removed = maps[:1, None] > maps[0].median()
    pixel_indices = np.flatnonzero(is_removed.cpu())
    expected = quantus.functions.perturb_func.noisy_linear_imputation(data["x_batch"][0], pixel_indices, noise=0)
    errors = impute_pixels(batch.images[:1], is_removed)[0].cpu().numpy() - expected
    agreement = f"imputed pixels within {errors.flat[pixel_indices].std() / np.ptp(expected):.2%} of the range, RMS"
    return Row("ROAD", "Quantus ROAD", 5, *seconds, agreement)


def _compare_randomization(batch, compute_maps, data, options, rounds):
    def explain_for_peer(model, inputs, targets, **_):
        x = torch.from_numpy(inputs).to(DEVICE)
        return (
            build_baseline("integrated-gradients", model, x, torch.zeros(()), 1)(x, batch.target_weights)[:, None]
            .cpu()
            .numpy()
        )

    def run_ours():
        maps = {"lrp": compute_maps(batch.images, batch.target_weights)}
        indices = np.arange(len(batch.images))
        without_runner_up = replace(batch, runner_up_weights=None)
        Scorecard(indices).measure_sensitivity(
            data["model"], without_runner_up, indices, {"lrp": compute_maps}, maps, 0
        )

    for skip_layers, peer in ((False, "a stage for each layer"), (True, "the last stage alone")):
        metric = quantus.MPRT(skip_layers=skip_layers, **options)
        seconds = measure_interleaved(run_ours, partial(metric, **data, explain_func=explain_for_peer), rounds=rounds)
        yield Row("Randomisation in three stages", f"Quantus MPRT, {peer}", 5, *seconds, "other random weights")


CASES = [compare_with_quantus]
