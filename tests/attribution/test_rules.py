import pytest
import torch
from torch import nn

from tests.attribution import naive, peer
from tests.attribution.networks import (
    RULES,
    VARIANTS,
    FunctionModule,
    assert_conserved,
    assert_near,
    build_cnn,
    build_linear,
    build_mlp,
    build_seeded,
    sample_normal,
)
from xai_cli import explain

SETTINGS = [
    ("epsilon", {"epsilon": 0.1}),
    ("alpha-beta", {"alpha": 2, "beta": 1}),
    ("alpha-beta", {"alpha": 1, "beta": 0}),
    ("gamma", {"gamma": 0.4}),
    ("weight-split", {"alpha": 0.7, "beta": 0.3}),
    ("bounded", {"bounds": (-4.0, 5.0)}),
]


@pytest.mark.parametrize("activation", [nn.SELU, nn.ReLU])
@pytest.mark.parametrize(("rule", "settings"), SETTINGS)
@pytest.mark.parametrize("variant", ["v1", "v2", "v3"])
def test_dense_rules_match_their_definitions(variant, rule, settings, activation):
    model = build_mlp((3, 7, 5, 4), activation)
    x = sample_normal(8, 3)
    explanation = explain(model, x, variant=variant, rule=rule, labels=[2] if variant == "v3" else None, **settings)
    assert_near(explanation.relevance.squeeze(1), naive.compute_relevance(model, x, variant, rule, label=2, **settings))
    assert_conserved(explanation)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("rule", "settings"), SETTINGS)
@pytest.mark.parametrize(
    ("convolution", "shape"),
    [
        (lambda: nn.Conv2d(2, 4, 3, stride=2, padding=1, groups=2), (2, 6, 5)),
        (lambda: nn.Conv2d(3, 2, (5, 3), stride=2, padding=(2, 0)), (3, 7, 6)),  # the last column is not read
        (lambda: nn.Conv2d(1, 2, 3, stride=3), (1, 6, 8)),
        (lambda: nn.Conv2d(2, 6, 1, stride=2, padding=2), (2, 3, 4)),
        (lambda: nn.Conv2d(2, 2, (2, 3), padding="same", dilation=(1, 2)), (2, 4, 4)),
        (lambda: nn.Conv1d(2, 3, 3, padding="valid", bias=False), (2, 7)),
        (lambda: nn.Conv3d(1, 2, 2), (1, 3, 3, 3)),
        (lambda: nn.ConvTranspose2d(2, 2, 3, stride=2, padding=1, output_padding=1, groups=2), (2, 2, 3)),
        (lambda: nn.ConvTranspose1d(2, 3, 2, dilation=2, output_padding=1), (2, 4)),
    ],
)
def test_a_convolution_follows_the_rule_of_its_matrix(convolution, shape, rule, settings):
    x = sample_normal(2, *shape)
    width = convolution()(x.float())[0].numel()
    model = build_seeded(lambda: nn.Sequential(convolution(), nn.ReLU(), nn.Flatten(), nn.Linear(width, 3)))
    explanation = explain(model, x, variant="v3", labels=[0, 1], rule=rule, **settings)
    assert_near(explanation.relevance[:, 1], naive.compute_relevance(model, x, "v3", rule, label=1, **settings))
    assert_conserved(explanation)


@pytest.mark.parametrize(("rule", "settings"), SETTINGS[:5])
def test_batch_norm_is_folded_into_the_layer_before_it(rule, settings):
    block = build_seeded(lambda: nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6)))
    block[1].weight.data[::2] *= -1
    model = nn.Sequential(block, nn.ReLU(), build_mlp((6, 3))[0])
    x = sample_normal(5, 4)
    explanation = explain(model, x, variant="v1", rule=rule, **settings)
    assert_near(explanation.relevance, naive.compute_relevance(model, x, "v1", rule, **settings))
    assert_conserved(explanation)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("rule", ["epsilon", "alpha-beta"])
def test_agrees_with_zennit(rule, dtype):
    model = build_mlp((40, 80, 60, 30)).to(dtype)
    x = sample_normal(600, 40).to(dtype)
    actual = explain(model, x, rule=rule).relevance
    with peer.create_dense_composite(rule).context(model):
        assert_near(actual, peer.compute_relevance(model, x, peer.select_positive), 1e-4)


@pytest.mark.parametrize("rule", RULES)
def test_v2_is_the_sum_of_v3(rule):
    model = build_mlp()
    x = sample_normal(30, 6)
    v3 = explain(model, x, variant="v3", rule=rule)
    assert v3.relevance.shape[1] > 1
    assert_near(v3.relevance.sum(1), explain(model, x, rule=rule).relevance)
    assert [row[row >= 0].tolist() for row in v3.labels] == [row.nonzero()[:, 0].tolist() for row in model(x) > 0]


@pytest.mark.parametrize("rule", RULES)
def test_v3_is_the_same_when_the_dense_layer_is_not_the_last_step(rule):
    model = build_mlp()
    x = sample_normal(30, 6)
    direct, reshaped = (
        explain(m, x, variant="v3", rule=rule) for m in (model, nn.Sequential(model, nn.Unflatten(1, (4, 1))))
    )
    assert_near(reshaped.relevance, direct.relevance)
    assert_conserved(reshaped)


@pytest.mark.parametrize("granule", ["sum", "mean", "max"])
@pytest.mark.parametrize(("rule", "settings"), SETTINGS[:5])
def test_v4_explains_the_granule(rule, settings, granule):
    model = build_mlp(seed=2)
    x = 3 * sample_normal(30, 6)
    v4 = explain(model, x, variant="v4", rule=rule, granule=granule, **settings)
    assert_near(v4.relevance, naive.compute_relevance(model, x, "v4", rule, granule=granule, **settings))
    assert_conserved(v4)
    has_one_label = v4.active.sum(1) == 1
    assert_near(
        v4.relevance[has_one_label], explain(model, x, variant="v3", rule=rule, **settings).relevance[has_one_label, 0]
    )


def test_v4_differs_from_v2_only_under_rules_that_split():
    model = build_mlp()
    x = sample_normal(30, 6)
    v2, v4 = (explain(model, x, variant=variant, epsilon=1e-12).relevance for variant in ("v2", "v4"))
    assert_near(v4, v2, 1e-7)
    v2, v4 = (explain(model, x, variant=variant, rule="alpha-beta").relevance for variant in ("v2", "v4"))
    assert (v4 - v2).norm() > 0.05 * v2.norm()


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_printed_rule_sums_to_zero_when_alpha_equals_beta(variant):
    explanation = explain(
        build_mlp((20, 40, 30, 4)), sample_normal(10, 20), variant=variant, rule="weight-split", alpha=0.5, beta=0.5
    )
    assert explanation.relevance.sum(-1).abs().max() < 1e-9 * explanation.relevance.abs().max()
    assert_near(explanation.account.lost, explanation.account.output)


@pytest.mark.parametrize("rule", [None, *RULES])
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_account_of_a_cnn_closes(variant, rule):
    assert_conserved(explain(build_cnn(), sample_normal(4, 3, 16, 16), variant=variant, rule=rule, epsilon=0.01))


def test_layer_rules_apply_to_matching_layers_only():
    model = build_mlp((5, 7, 3))
    x = sample_normal(1, 5)
    with torch.no_grad():
        hidden = naive.propagate_row("gamma", model[:2](x)[0], model[2].weight, model[2].bias, model(x)[0])
        expected = naive.propagate_row("alpha-beta", x[0], model[0].weight, model[0].bias, hidden, alpha=2, beta=1)
    assert_near(explain(model, x, variant="v1", rule="gamma", layer_rules={"0": "alpha-beta"}).relevance[0], expected)


@pytest.mark.parametrize("rule", RULES)
def test_a_single_logit_explains_the_predicted_class(rule):
    model = build_mlp((6, 12, 1))
    x = sample_normal(20, 6)
    weight = model[2].weight.data
    bias = model[2].bias.data
    both_sides = nn.Sequential(model[:2], build_linear(torch.cat([weight, -weight]), torch.cat([bias, -bias])))
    squeezed = FunctionModule(lambda module, x: module.inner(x).squeeze().sigmoid(), inner=model)
    assert 0 < (model(x) > 0).sum() < len(x)
    expected = explain(both_sides, x, rule=rule, task="single-label").relevance
    for variant in VARIANTS:
        assert_near(
            explain(squeezed, x, variant=variant, rule=rule, task="single-label").relevance.squeeze(1), expected
        )


@pytest.mark.parametrize("activations", [(nn.ReLU(), nn.Sigmoid()), (nn.ReLU(),)])
@pytest.mark.parametrize("last_rule", ["gamma", "bounded"])
def test_gamma_is_exact_where_inactive_units_have_relevance(activations, last_rule):
    first, _, second, _, last = build_mlp((4, 6, 5, 3)).requires_grad_(False)
    model = nn.Sequential(first, nn.ReLU(), second, nn.Sequential(*activations), last)
    x = sample_normal(1, 4)
    options = {"bounds": (-1.0, 2.0)}
    expected = naive.propagate_row(last_rule, model[:4](x)[0], last.weight, last.bias, model(x)[0], **options)
    expected = naive.propagate_row("gamma", model[:2](x)[0], second.weight, second.bias, expected)
    expected = naive.propagate_row("gamma", x[0], first.weight, first.bias, expected)
    explanation = explain(model, x, variant="v1", rule="gamma", layer_rules={"4": last_rule}, **options)
    assert_near(explanation.relevance[0], expected)
