"""The quality of the default pixel maps beside other methods'."""

import os
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch.nn import functional

from benchmarks.inputs import create_directory, locate_data
from benchmarks.peers.lxt_maps import compute_lxt_maps
from xai_cli.attribution.composites import Composite
from xai_cli.attribution.image_methods import IMAGE_BASELINES, build_baseline, compute_lrp_maps
from xai_cli.attribution.targets import LrpConfig
from xai_cli.backend import use_full_precision
from xai_cli.commands.rule_choice import choose_rule
from xai_cli.config.loader import load_config, to_yaml
from xai_cli.metrics.saliency import TargetedImages, measure_lattice
from xai_cli.metrics.significance import compare_means
from xai_cli.pipeline.preparation import prepare_dataset, prepare_models
from xai_cli.pipeline.replacement_sources import require_replacement_source
from xai_cli.preset_names import EPSILON_GAMMA_BOX
from xai_cli.storage.run_directory import create_run
from xai_cli.tracing.outputs import make_logit_function
lazy from benchmarks.image_lrp_cases import compute_autolrp_relevance

DATASETS = ("voc7", "tb-india", "chestxray14")
NETWORKS = (
    "resnet50.a1_in1k",
    "convnext_tiny.fb_in22k_ft_in1k",
    "vit_small_patch16_224.augreg_in21k_ft_in1k",
    "swin_tiny_patch4_window7_224.ms_in1k",
)
DEFAULT_NETWORK = "resnet18.a1_in1k"
DEFAULTS = ("auto", "fixed")
METHODS = (*DEFAULTS, *IMAGE_BASELINES, "lxt", "autolrp")
TEST_IMAGE_COUNT = int(os.environ.get("XAI_BENCHMARK_IMAGES", 24))
SLOW_METHODS = ("integrated-gradients", "smoothgrad", "occlusion")  # these get the first third of the images
CHECK_GRID = 8  # 28-pixel patches, filled from a blurred copy: rule selection uses neither
BLUR_GRID = 7
TOTAL_STRIDE = 32
INTERIOR = slice(TOTAL_STRIDE, -TOTAL_STRIDE)  # relevance along an edge of all images also raises the lattice measure


@contextmanager
def open_experiment(network, dataset):
    """Yield the experiment of a default `train-ml`: a new head on the frozen `network`."""
    path = locate_data(f"images/{dataset}/labels.csv")
    config = load_config([f"data.path={path}", f"model.name={network}", f"out={create_directory('runs')}"])
    with create_run(config.out, "train-ml", dataset, to_yaml(config), 0) as run, torch.no_grad(), use_full_precision():
        yield prepare_models(prepare_dataset(config, run))


def build_default_config(experiment):
    return LrpConfig(Composite(bounds=experiment.models.bounds, root="backbone"), experiment.decision_rule)


@torch.enable_grad()
def compute_autolrp_maps(model, images, _target_weights):
    """autoLRP's maps of the largest logit, under CP-LRP with γ."""
    return compute_autolrp_relevance(model, images.contiguous()).sum(1).detach()


def sample_test_indices(experiment):
    """Return the held-out images in a fixed random order, so that a smaller sample is part of a larger one."""
    return np.random.default_rng(0).permutation(np.flatnonzero(experiment.dataset.split.held_out))


def build_lrp_method(experiment, rule):
    config = build_default_config(experiment)
    rule_config = replace(config, composite=replace(config.composite, rule=rule))
    return partial(compute_lrp_maps, experiment.models.get_module(0), rule_config)


def build_method(experiment, name, images):
    """Return the map function of `name`, one of `METHODS`."""
    model = experiment.models.get_module(0)
    if name == "auto":
        choice = choose_rule(experiment, build_default_config(experiment), sample_test_indices(experiment))
        return build_lrp_method(experiment, choice.rule)
    if name == "fixed":
        return build_lrp_method(experiment, None)
    if name in IMAGE_BASELINES:
        return build_baseline(name, model, images, require_replacement_source(experiment, 0).mean)
    return partial({"lxt": compute_lxt_maps, "autolrp": compute_autolrp_maps}[name], model)


def load_batch(experiment, indices):
    images = experiment.models.load_inputs(0, indices)
    forward = make_logit_function(experiment.models.get_module(0), images)
    return TargetedImages.from_predictions(forward, images, experiment.dataset.task)


def measure_check_gains(batch, maps):
    coarse = functional.adaptive_avg_pool2d(batch.images, BLUR_GRID)
    blurred = functional.interpolate(coarse, batch.images.shape[2:], mode="bilinear")
    return batch.measure_srg(maps.nan_to_num(), blurred, CHECK_GRID)


def measure_gains(network, dataset, methods=METHODS):
    """Yield the SRG of each method on each sampled test image."""
    with open_experiment(network, dataset) as experiment:
        for name in methods:
            indices = sample_test_indices(experiment)[: TEST_IMAGE_COUNT // (3 if name in SLOW_METHODS else 1)]
            batch = load_batch(experiment, indices)
            compute_maps = build_method(experiment, name, batch.images)
            maps = torch.cat([*map(compute_maps, batch.images.split(4), batch.target_weights.split(4), strict=True)])
            gains = measure_check_gains(batch, maps).tolist()
            for index, gain in zip(indices, gains, strict=True):
                case = {"network": network, "data": dataset, "image": index, "group": experiment.dataset.groups[index]}
                yield case | {"method": name, "srg": gain}


def list_better_rivals(gains, default):
    """Return the methods that beat `default` in a paired test on the images that both explained."""
    rivals = []
    for rival in gains.columns.difference(DEFAULTS):
        differences = (gains[default] - gains[rival]).dropna()
        patients = pd.factorize(differences.index.droplevel(["network", "image"]))[0]
        if compare_means(differences.to_numpy(), patients)[0] < 0:
            rivals.append(rival)
    return ", ".join(rivals)


def summarize_gains(records):
    """Yield the mean SRG of each method for each network and data set, for each network, and over all."""
    gains = pd.DataFrame(records).pivot(index=["network", "data", "group", "image"], columns="method", values="srg")
    by_network = [((network, "all"), part) for network, part in gains.groupby("network")]
    for (network, dataset), part in [*gains.groupby(["network", "data"]), *by_network, (("all", "all"), gains)]:
        verdicts = {f"{default} below": list_better_rivals(part, default) for default in DEFAULTS}
        yield {"network": network, "data": dataset} | part[list(METHODS)].mean().to_dict() | verdicts


def compare_map_quality():
    """SRG of the default maps and of each rival. XAI_BENCHMARK_IMAGES sets the sample size."""
    return summarize_gains([*measure_gains(network, dataset) for network in NETWORKS for dataset in DATASETS])


def compare_lattices():
    """The lattice measure and SRG of a ResNet's fixed default, beside those of the preset that keeps the lattice."""
    for network in (DEFAULT_NETWORK, NETWORKS[0]):
        with open_experiment(network, "tb-india") as experiment:
            batch = load_batch(experiment, sample_test_indices(experiment))
            for rule in (None, EPSILON_GAMMA_BOX):
                maps = build_lrp_method(experiment, rule)(batch.images, batch.target_weights)
                yield {
                    "network": network,
                    "rule": rule or "default",
                    "images": len(maps),
                    "srg": measure_check_gains(batch, maps).mean().item(),
                    "lattice": measure_lattice(maps, TOTAL_STRIDE),
                    "without the outer cells": measure_lattice(maps[:, INTERIOR, INTERIOR], TOTAL_STRIDE),
                }


CASES = [compare_lattices, compare_map_quality]
