"""Which rule reaches which layer, and what the default does to a map."""

import pytest
import timm
import torch
from scipy.ndimage import gaussian_filter
from timm.models import ResNet
from timm.models.resnet import BasicBlock
from torch import nn
from torch.nn import functional

from tests.attribution import naive
from tests.attribution.networks import (
    FunctionModule,
    assert_conserved,
    assert_near,
    build_cnn,
    build_mlp,
    build_seeded,
    sample_normal,
)
from xai_cli import InputError, explain
from xai_cli.attribution.lattice import smooth_map
from xai_cli.attribution.presets import Preset, list_candidate_composites
from xai_cli.attribution.rules import Gamma
from xai_cli.config.schema import LrpSection
from xai_cli.preset_names import PRESET_FAMILIES
from xai_cli.tracing.recorder import trace_model

SCALES = torch.tensor([1.0, 3.0, -0.2, 0.5], dtype=torch.float64)
CHANNEL_MEAN = torch.tensor([0.4, 0.5, 0.3], dtype=torch.float64)[:, None, None]


def wrap_model(model, preprocess=lambda x: x, postprocess=lambda logits: logits):
    return FunctionModule(lambda module, x: postprocess(module.inner(preprocess(x))), inner=model)


@pytest.mark.parametrize(
    ("preprocess", "bounds"),
    [
        (lambda x: x * 4, (0.0, 4.0)),
        (lambda x: -2 * x, (-2.0, 0.0)),
        (lambda x: (x - CHANNEL_MEAN) / 0.25, (-4 * CHANNEL_MEAN, 4 - 4 * CHANNEL_MEAN)),
        (lambda x: functional.avg_pool2d(x.repeat(1, 1, 2, 2), 2) * 255, (0.0, 255.0)),
        (lambda x: functional.layer_norm(x, x.shape[1:]), None),
    ],
)
def test_bounds_follow_the_input_to_the_first_convolution(preprocess, bounds):
    model = build_cnn()
    x = sample_normal(2, 3, 16, 16).sigmoid()
    options = {"variant": "v1", "rule": "epsilon-gamma-box", "epsilon": 1e-12}
    graph_model = nn.Sequential(wrap_model(nn.Identity(), preprocess), model)
    explanation = explain(graph_model, x, bounds=(0.0, 1.0), **options)
    at_convolution = explain(model, preprocess(x), bounds=bounds, **options).relevance
    # Under ε, the preprocessing passes R / z back along its gradient.
    x.requires_grad_()
    if bounds is None:
        deviation = x - x.mean((1, 2, 3), keepdim=True)
        preprocessed = deviation / (x.var((1, 2, 3), False, True) + 1e-5).sqrt().detach()
    else:
        preprocessed = preprocess(x)
    expected = x * torch.autograd.grad(preprocessed, x, at_convolution / preprocessed)[0]
    assert_near(explanation.relevance, expected, 1e-6)


def test_the_bounded_rule_on_all_layers_takes_bounds_for_each_channel():
    x = sample_normal(2, 3, 16, 16).sigmoid()
    assert_conserved(explain(build_cnn(), x, variant="v1", rule="bounded", bounds=(-CHANNEL_MEAN, 1 + CHANNEL_MEAN)))
    with pytest.raises(InputError, match=r"bounds has shape \(3,\)"):
        explain(build_cnn(), x, bounds=(torch.zeros(3), torch.ones(3)))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("parametrize", [nn.utils.parametrizations.weight_norm, nn.utils.weight_norm])
def test_layer_rules_reach_a_layer_with_a_computed_weight(parametrize):
    x = sample_normal(5, 6)
    model = build_mlp()
    expected = explain(model, x, variant="v1", layer_rules={"2": "alpha-beta"}).relevance
    assert (expected - explain(model, x, variant="v1").relevance).norm() > 0.1 * expected.norm()
    parametrize(model[2])
    assert_near(explain(model, x, variant="v1", layer_rules={"2": "alpha-beta"}).relevance, expected, 1e-7)


def test_layer_rules_reach_a_weight_that_is_used_outside_its_module():
    x = sample_normal(5, 6)
    layer = build_mlp((6, 3))[0]
    model = FunctionModule(lambda module, x: functional.linear(x, module.head.weight, module.head.bias), head=layer)
    actual = explain(model, x, variant="v1", layer_rules={"head": "gamma"}).relevance
    assert_near(actual, naive.compute_relevance([layer], x, "v1", "gamma"))


@pytest.mark.parametrize("rule", ["epsilon", "alpha-beta"])
def test_v4_pools_a_scaled_head_with_its_scales(rule):
    x = sample_normal(20, 6)
    actual = explain(wrap_model(build_mlp(), postprocess=SCALES.mul), x, variant="v4", rule=rule)
    scaled_model = build_mlp()
    scaled_model[4].weight.data *= SCALES[:, None]
    scaled_model[4].bias.data *= SCALES
    assert_near(actual.relevance, naive.compute_relevance(scaled_model, x, "v4", rule, alpha=2, beta=1))
    assert_conserved(actual)


@pytest.mark.parametrize("granule", ["sum", "mean", "max"])
def test_v4_pools_a_head_that_is_a_pointwise_convolution(granule):
    x = sample_normal(20, 6)
    model = build_mlp()
    head = nn.Conv2d(8, 4, 1, dtype=torch.float64)
    head.load_state_dict({"weight": model[4].weight[..., None, None], "bias": model[4].bias})
    convolutional_model = nn.Sequential(model[:4], nn.Unflatten(1, (8, 1, 1)), head)
    actual = explain(convolutional_model, x, variant="v4", rule="gamma", granule=granule).relevance
    assert_near(actual, naive.compute_relevance(model, x, "v4", "gamma", granule=granule))


def test_a_preset_assigns_its_rules_by_the_kind_of_layer():
    model = build_seeded(lambda: timm.create_model("test_vit", img_size=32, depth=2, num_classes=3))
    x = sample_normal(2, 3, 32, 32)
    actual = explain(model, x, variant="v1", rule=Preset(None, 0.0, 0.3, removes_lattice=False)).relevance
    layer_rules = {"patch_embed": "bounded", "blocks.*.mlp": "gamma"}
    assert_near(actual, explain(model, x, variant="v1", rule="epsilon", gamma=0.3, layer_rules=layer_rules).relevance)


def test_a_decaying_preset_scales_gamma_by_depth():
    model = build_seeded(lambda: nn.Sequential(*[*(nn.Conv2d(3, 3, 2), nn.Tanh()) for _ in range(4)], nn.Flatten()))
    model.append(build_mlp((12, 2))[0])
    x = sample_normal(2, 3, 6, 6)
    # The five weighted layers are at depths 0, 1/4, 1/2, 3/4 and 1.
    layer_rules = {"0": "bounded", "2": Gamma(0.3 * 6**0.5), "4": Gamma(0.3), "6": Gamma(0.3 / 6**0.5)}
    expected = explain(model, x, variant="v1", rule="epsilon", layer_rules=layer_rules).relevance
    assert_near(explain(model, x, variant="v1", rule="decaying-epsilon-gamma-box-0.3").relevance, expected)


@pytest.mark.parametrize(("pool", "attention"), [("token", "cp-lrp"), ("avg", "attn-lrp")])
def test_a_class_token_decides_the_default_attention_rule(pool, attention):
    model = timm.create_model("test_vit", img_size=32, depth=1, global_pool=pool, class_token=pool == "token").eval()
    assert attention in list_candidate_composites(trace_model(model, torch.rand(1, 3, 32, 32)))[0]


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "test_vit"])
def test_the_first_candidate_is_the_default_and_the_others_differ(name):
    options = {"img_size": 32, "depth": 2} if name == "test_vit" else {}
    model = timm.create_model(name, num_classes=3, **options).eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    x = sample_normal(1, 3, 32, 32).float()
    default, *others = list_candidate_composites(trace_model(model, x.clone()))
    expected = explain(model, x, variant="v1").relevance
    assert explain(model, x, variant="v1", rule=LrpSection(rule=default).rule).relevance.equal(expected)
    assert not any(explain(model, x, variant="v1", rule=other).relevance.equal(expected) for other in others)
    assert not explain(model, x, variant="v1", gamma=7.0).relevance.equal(expected)


class MixingBlocks(nn.Module):
    """Two residual blocks on a 4 × 4 grid, each of which adds a multiple of its mirrored input."""

    def forward(self, x):
        for factor in (0.5, 2.0):
            x = x + factor * x.flip(3)
        return (x * torch.arange(4.0)).sum((1, 2, 3))[:, None].expand(-1, 2)


def test_a_blockwise_map_is_the_weighted_mean_of_the_maps_after_each_block():
    x = torch.rand(3, 1, 4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + 1
    first = x + 0.5 * x.flip(3)
    second = first + 2 * first.flip(3)
    second_gradient = torch.arange(4.0).double()
    first_gradient = second_gradient + 2 * second_gradient.flip(0)
    input_gradient = first_gradient + 0.5 * first_gradient.flip(0)
    expected = x * input_gradient / 2 + first * first_gradient / 4 + second * second_gradient / 4
    explanation = explain(MixingBlocks(), x, variant="v3", labels=[0], rule="blockwise-epsilon-gamma-box")
    assert_near(explanation.relevance[:, 0], expected, 1e-5)
    assert_conserved(explanation)


class RegisterBlocks(nn.Module):
    """A class token and 4 × 4 cells. The second block makes cell 5 a hundred times as large."""

    def forward(self, x):
        tokens = torch.cat([x.new_ones(len(x), 1, 3), x.flatten(2).mT], 1)
        tokens = tokens + 0.5 * tokens
        tokens = tokens + tokens * torch.where(torch.arange(17) == 6, 99.0, 0.0)[:, None]
        attends_itself = torch.eye(17, dtype=torch.bool)
        return functional.scaled_dot_product_attention(tokens, tokens, tokens, attends_itself).sum(1)


def test_a_register_absorbs_its_relevance_and_a_strong_marker_keeps_it():
    x = torch.ones(2, 3, 4, 4, dtype=torch.float64)
    x[:, :, 3, 0] = 100
    explanation = explain(RegisterBlocks(), x, variant="v3", labels=[0, 1], rule="blockwise-epsilon-gamma-box")
    expected = 1.5 * x[:, 0]
    expected[:, 1, 1] = 0
    assert_near(explanation.relevance[:, 1].sum(1), expected, 1e-5)
    assert_near(explanation.account.absorbed, torch.full((2, 2), 151.5).double(), 1e-5)
    assert_conserved(explanation)


@pytest.mark.parametrize("size", [32, 48])
def test_blockwise_maps_of_a_transformer_add_up_over_labels_and_conserve_relevance(size):
    model = build_seeded(lambda: timm.create_model("test_vit", img_size=size, depth=2, num_classes=3))
    x = sample_normal(2, 3, size, size)
    by_label = explain(model, x, variant="v3", labels=[0, 1, 2])
    assert_conserved(by_label)
    assert_near(by_label.relevance.sum(1), explain(model, x, variant="v1").relevance)
    assert_near(by_label.relevance[1:], explain(model, x[1:], variant="v3", labels=[0, 1, 2]).relevance)


def test_the_config_accepts_every_preset_family():
    assert [LrpSection(rule=family).rule for family in PRESET_FAMILIES] == list(PRESET_FAMILIES)
    with pytest.raises(ValueError, match="cp-lrp"):
        LrpSection(rule="cp-lrp-high")


def measure_lattice(relevance, stride):
    """Return the peak over the mean of |map|, averaged over all cells of the stride."""
    maps = relevance.sum(1).abs()
    cell = maps.unflatten(1, (-1, stride)).unflatten(3, (-1, stride)).mean((0, 1, 3))
    return cell.max() / cell.mean()


def test_the_default_removes_the_lattice_and_conserves_relevance():
    torch.manual_seed(0)
    model = ResNet(BasicBlock, (1, 1, 1, 1), num_classes=3, channels=(8, 8, 8, 8)).eval()
    x = torch.rand(4, 3, 224, 224)
    default = explain(model, x, task="single-label")
    assert measure_lattice(explain(model, x, task="single-label", rule="epsilon-gamma-box").relevance, 32) > 5
    assert measure_lattice(default.relevance, 32) < 1.5
    assert_conserved(default, 1e-4)


@pytest.mark.parametrize("shape", [(150, 160), (1, 100_000)])
def test_smoothing_is_a_mirrored_gaussian_that_keeps_the_sum(shape):
    relevance = sample_normal(2, *shape) + 1
    sigma = min(shape) / 75
    expected = gaussian_filter(relevance.numpy(), sigma, truncate=3, axes=(1, 2))
    assert_near(smooth_map(relevance), expected)
    assert_near(smooth_map(relevance).sum((1, 2)), relevance.sum((1, 2)))


@pytest.mark.parametrize(
    ("x", "expected"), [((3.0, -2.5), (0.5, 0.0)), ((-3.0, 2.5), (-0.5, 0.0)), ((3.0, 1.0), (3.0, 1.0))]
)
def test_a_residual_sum_gives_relevance_to_the_terms_with_its_sign(x, expected):
    model = FunctionModule(lambda _, x: x[:, :1] + x[:, 1:])
    explanation = explain(model, [x], variant="v1", rule="residual-gamma-box")
    assert_near(explanation.relevance, [expected], 1e-5)
    assert_conserved(explanation)
    assert_near(explain(model, [x], variant="v1", rule="gamma-box").relevance, [x], 1e-5)
