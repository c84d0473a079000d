"""Relevance maps of current image models beside LXT, autoLRP, Zennit and a plain gradient."""

import copy
from functools import partial

import autolrp
import torch
from torchvision import models

from benchmarks.lrp_cases import compare_with_peer, compute_relevance, list_batched_calls
from benchmarks.timing import DEVICE, Row, measure_interleaved
from tests.attribution import lxt_peer, peer
from tests.attribution.architectures import randomize_vectors
from tests.attribution.lxt_peer import CONVOLUTION_GAMMA, FEED_FORWARD_GAMMA
from tests.attribution.networks import build_seeded, sample_normal
from xai_cli.attribution.presets import Preset

FINDING_COUNT = 14
IMAGE_COUNT = 4
PIXEL_BOUNDS = (-2.0, 3.0)
MAX_GRADIENT_OVERHEAD = 1.2
FLOAT32_TOLERANCE = 1e-2  # the tests compare in float64, to 1e-4
LXT_PRESET = Preset(CONVOLUTION_GAMMA, CONVOLUTION_GAMMA, FEED_FORWARD_GAMMA, removes_lattice=False)
MODELS = {
    "ViT-S": partial(models.VisionTransformer, 224, 16, 12, 6, 384, 1536),
    "Swin-T": models.swin_t,
    "ConvNeXt-T": models.convnext_tiny,
}


def build_model(create_model):
    model = randomize_vectors(build_seeded(partial(create_model, num_classes=FINDING_COUNT)))
    return model.to(DEVICE, torch.float32).requires_grad_(False)


def sample_images(count):
    return sample_normal(count, 3, 224, 224).clamp(*PIXEL_BOUNDS).to(DEVICE, torch.float32)


def compute_input_times_gradient(model, x):
    x = x.detach().requires_grad_()
    return x.detach() * torch.autograd.grad(model(x).amax(1).sum(), x)[0]


def compute_autolrp_relevance(model, x):
    """autoLRP chooses rules by operator, so its γ applies to the attention projections as well."""
    rules = autolrp.BASE | autolrp.CPLRP
    rules["ConvolutionBackward"] = ("gamma", {"gamma": CONVOLUTION_GAMMA})
    rules["AddmmBackward"] = ("gamma", {"gamma": FEED_FORWARD_GAMMA})
    maps = []
    for image in x.split(1):
        inputs = autolrp.tensor(image)
        logits = model(inputs)
        logits[0, logits.argmax()].lrp(config=autolrp.LRPConfig(rule=rules))
        maps.append(inputs.relevance)
    return torch.cat(maps)


def measure_gamma_recipe():
    x = sample_images(IMAGE_COUNT)
    for name, create_model in MODELS.items():
        model = build_model(create_model)
        work = f"LRP of {name} under the γ recipe, {IMAGE_COUNT} images"
        ours = partial(compute_relevance, model, x, task="single-label", rule=LXT_PRESET)
        seconds, autolrp_seconds = measure_interleaved(ours, partial(compute_autolrp_relevance, model, x), rounds=3)
        yield Row(work, "autoLRP", 2, seconds, autolrp_seconds, "not compared: its rules differ")
        # LXT replaces functions of torch, so the two sides cannot take turns within one context.
        patched_model = copy.deepcopy(model)

        def run_lxt(batch_size, patched_model=patched_model):
            with lxt_peer.patch_model(patched_model):
                return torch.cat([compute_input_times_gradient(patched_model, batch) for batch in x.split(batch_size)])

        calls = [partial(run_lxt, batch_size) for batch_size in (1, IMAGE_COUNT)]
        yield compare_with_peer(work, "LXT", 2, ours, calls, rounds=3, tolerance=FLOAT32_TOLERANCE)
        default = partial(compute_relevance, model, x, task="single-label")
        seconds, *lxt_seconds = measure_interleaved(default, *calls, rounds=3)
        yield Row(f"The default maps of {name}", "LXT's γ recipe", 2, seconds, min(lxt_seconds), "other rules")


def measure_epsilon_overhead():
    x = sample_images(IMAGE_COUNT)
    for name, create_model in MODELS.items():
        model = build_model(create_model)
        calls = list_batched_calls(partial(compute_input_times_gradient, model), x, (1, IMAGE_COUNT))
        seconds, *gradient_seconds = measure_interleaved(
            partial(compute_relevance, model, x, task="single-label", rule="epsilon"), *calls
        )
        work = f"LRP of {name} under ε, {IMAGE_COUNT} images"
        yield Row(work, "A plain gradient", 1 / MAX_GRADIENT_OVERHEAD, seconds, min(gradient_seconds), "another method")


def compute_each_finding(model, x, is_relevance):
    """Run one forward pass, and one backward pass for each finding."""
    x = x.detach().requires_grad_()
    logits = model(x)
    starts = torch.eye(FINDING_COUNT, device=DEVICE)[:, None] * (logits.detach() if is_relevance else 1)
    gradients = torch.stack([torch.autograd.grad(logits, x, start, retain_graph=True)[0] for start in starts], 1)
    return gradients if is_relevance else gradients * x.detach()[:, None]


def measure_all_findings():
    x = sample_images(1)
    options = {"variant": "v3", "labels": range(FINDING_COUNT)}
    model = build_model(MODELS["ViT-S"])
    patched_model = copy.deepcopy(model)

    def run_lxt():
        with lxt_peer.patch_model(patched_model):
            return compute_each_finding(patched_model, x, is_relevance=False)

    ours = partial(compute_relevance, model, x, rule=LXT_PRESET, **options)
    work = f"Maps for {FINDING_COUNT} findings of one image"
    yield compare_with_peer(f"{work}, ViT-S", "LXT", 4, ours, [run_lxt], rounds=3, tolerance=FLOAT32_TOLERANCE)
    model = build_model(models.resnet18)
    ours = partial(compute_relevance, model, x, rule="epsilon-gamma-box", bounds=PIXEL_BOUNDS, **options)
    with peer.create_image_composite(*PIXEL_BOUNDS).context(copy.deepcopy(model)) as hooked_model:
        images = (x, x.contiguous(memory_format=torch.channels_last))
        calls = [partial(compute_each_finding, hooked_model, image, is_relevance=True) for image in images]
        yield compare_with_peer(f"{work}, ResNet-18", "Zennit", 4, ours, calls, rounds=3, tolerance=FLOAT32_TOLERANCE)


CASES = [measure_gamma_recipe, measure_epsilon_overhead, measure_all_findings]
