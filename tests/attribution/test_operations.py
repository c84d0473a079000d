"""Ways of writing a model: what is followed, and what is refused by name."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from tests.attribution import naive
from tests.attribution.networks import (
    RULES,
    VARIANTS,
    FunctionModule,
    assert_conserved,
    assert_near,
    build_between_layers,
    build_linear,
    build_mlp,
    build_seeded,
    sample_normal,
)
from xai_cli import InputError, explain
from xai_cli.tracing.recorder import trace_model

SHIFT = torch.full((1, 6), 0.5, dtype=torch.float64)


@pytest.mark.parametrize("activation", [nn.SELU, nn.ELU, nn.SiLU, nn.GELU, nn.Tanh])
def test_activations_pass_relevance_through(activation):
    model = build_mlp((6, 9, 3), activation)
    x = sample_normal(4, 6)
    assert_near(explain(model, x).relevance, naive.compute_relevance(model, x, "v2", "epsilon"))


@pytest.mark.parametrize("rule", ["epsilon", "alpha-beta"])
@pytest.mark.parametrize(
    ("function", "equivalent"),
    [
        (functional.selu, nn.SELU()),
        (nn.SELU(inplace=True), nn.SELU()),
        (nn.ReLU(inplace=True), nn.ReLU()),
        (lambda h: functional.relu(h, True), nn.ReLU()),
        (lambda h: functional.dropout(h, training=False).view(-1, 2, 3).relu_().flatten(1), nn.ReLU()),
        (lambda h: h * torch.sigmoid(h), nn.SiLU()),
        (lambda h: torch.cat(h.tanh().chunk(3, 1), dim=-1), nn.Tanh()),
        (lambda h: torch.stack([h[:, i] for i in range(6)]).T.tanh(), nn.Tanh()),
        (lambda h: torch.stack([h, h, h]).mean(0).tanh(), nn.Tanh()),
        (lambda h: torch.maximum(h, 0 * SHIFT), nn.ReLU()),
        (lambda h: h.clone().add_(h).div_(2).tanh(), nn.Tanh()),
        (lambda h: h + torch.zeros_like(h) + SHIFT, lambda h: 0.5 + h),
        (lambda h: 1 - h, lambda h: -h + 1),
        (lambda h: h.view(-1, 2, 3).roll((1, -1), (1, -1)).flatten(1), lambda h: h[:, [4, 5, 3, 1, 2, 0]]),
        (lambda h: functional.pad(h, (0, 0))[:, :6].tanh(), nn.Tanh()),
        (
            lambda h: torch.batch_norm(h, SHIFT[0] + 2, None, -SHIFT[0], SHIFT[0], False, 0.1, 0.2, False),
            lambda h: functional.batch_norm(h, -SHIFT[0], SHIFT[0], SHIFT[0] + 2, eps=0.2),
        ),
    ],
)
@pytest.mark.parametrize("rows", [1, 5])
def test_equivalent_expressions_give_the_same_relevance(function, equivalent, rule, rows):
    actual, expected = (
        explain(build_between_layers(f), sample_normal(rows, 6), variant="v1", rule=rule, epsilon=1e-12)
        for f in (function, equivalent)
    )
    assert_near(actual.relevance, expected.relevance, 1e-7)
    assert_conserved(actual)


def test_a_module_used_twice():
    layer = build_mlp((6, 6))[0]
    activation = nn.SELU()
    x = sample_normal(4, 6)
    model = nn.Sequential(layer, activation, layer, activation, layer)
    assert_near(explain(model, x).relevance, naive.compute_relevance(model, x, "v2", "epsilon"))


def test_a_residual_addition_is_not_counted_twice():
    model = FunctionModule(lambda module, x: x + module.double_it(x), double_it=build_linear([[2.0]]))
    assert_near(explain(model, [[1.0]]).relevance, [[3.0]], 1e-5)


@pytest.mark.parametrize("final_activation", [nn.Sigmoid(), nn.LogSigmoid()])
def test_the_logit_is_explained_and_not_its_sigmoid(final_activation):
    explanation = explain(nn.Sequential(build_linear([[-1.0, 1.0]]), final_activation), [[2.0, 1.0]], variant="v1")
    assert_near(explanation.relevance, [[-2.0, 1.0]], 1e-5)


@pytest.mark.parametrize("offset", [-10.0, 10.0])
def test_a_softmax_classifier_explains_its_predicted_class(offset):
    model = nn.Sequential(build_linear(torch.eye(3), [offset] * 3), nn.Softmax(1))
    explanation = explain(model, [[1.0, 3.0, 2.0]], task="single-label")
    assert explanation.active.tolist() == [[False, True, False]]
    assert_near(explanation.relevance, [[0.0, 3.0, 0.0]], 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_alpha_beta_keeps_the_total_of_a_unit_with_one_sign(dtype):
    explanation = explain(build_linear([[0.1, 0.7]]).to(dtype), [[3.0, 1.0]], rule="alpha-beta", alpha=2, beta=1)
    assert_near(explanation.relevance, [[0.3, 0.7]], 1e-5)


def test_the_share_of_the_bias_is_reported():
    account = explain(build_linear([[1.0, 2.0]], [3.0]), [[1.0, 1.0]]).account
    assert_near(torch.cat(account), [6.0, 3.0, 3.0, 0.0], 1e-5)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("variant", VARIANTS[1:])
def test_rows_with_nothing_to_explain_are_flagged(variant, rule):
    model = nn.Sequential(build_linear(torch.eye(2)), nn.SELU(), build_linear([[1.0, 2.0], [2.0, 1.0]]))
    explanation = explain(model, [[0.0, 0.0], [-1.0, -2.0], [1.0, 2.0]], variant=variant, rule=rule)
    assert explanation.explained.reshape(3, -1).any(1).tolist() == [False, False, True]
    assert not explanation.relevance[:2].any()
    assert all(term.isfinite().all() for term in (explanation.relevance, *explanation.account))


def test_a_layer_keeps_its_output_before_an_in_place_relu():
    model = build_mlp(activation=lambda: nn.ReLU(inplace=True))
    x = sample_normal(4, 6)
    with torch.no_grad():
        assert_near(trace_model(model, x, ["0"]).layers["0"].tensor, model[0](x))


def test_a_constant_that_is_concatenated_absorbs_its_share():
    model = FunctionModule(
        lambda module, x: module.head(torch.cat([x, torch.ones_like(x), x], 1)), head=build_linear([[1.0, 2.0, 4.0]])
    )
    assert_near(torch.cat(explain(model, [[1.0]]).account), [7.0, 5.0, 2.0, 0.0], 1e-5)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_mean_of_networks_has_the_mean_of_their_relevance(variant):
    members = [build_mlp(seed=seed) for seed in range(5)]
    x = sample_normal(9, 6)
    weight = torch.cat([member[4].weight.data for member in members], 1) / 5
    model = FunctionModule(
        lambda module, x: module.head(torch.cat([trunk(x) for trunk in module.trunks], 1)),
        trunks=nn.ModuleList(member[:4] for member in members),
        head=build_linear(weight, sum(member[4].bias.data for member in members) / 5),
    )
    options = {"variant": variant, "epsilon": 1e-12, "threshold": -99, "labels": [3, 1] if variant == "v3" else None}
    explanation = explain(model, x, **options)
    assert_near(explanation.relevance, sum(explain(member, x, **options).relevance for member in members) / 5, 1e-7)
    assert_conserved(explanation)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("function", "name"),
    [
        (torch.tan, "`tan`"),
        (lambda h: functional.dropout(h), "`dropout` stays random"),
        (lambda h: functional.batch_norm(h, None, None, training=True), "`batch_norm`"),
        (lambda h: torch.from_numpy(np.tanh(h.numpy())), "`numpy`"),
        (lambda h: torch.add(h, h, out=torch.empty_like(h)), "out="),
        (lambda h: torch.jit.CompilationUnit("def f(h):\n return h.tanh()\n").f(h), "outside torch's Python"),
    ],
)
def test_an_operation_with_no_rule_is_named_before_long_work(function, name):
    model = build_between_layers(function)
    batch_sizes = []
    model.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    with pytest.raises(InputError, match=name):
        explain(model, torch.ones(300_000, 6))
    assert sum(batch_sizes) < 30_000


def test_v4_needs_a_final_dense_layer():
    with pytest.raises(InputError, match="V4 pools"):
        explain(
            FunctionModule(lambda module, x: module.inner(x)[:, :2], inner=build_mlp((6, 6))),
            sample_normal(3, 6),
            variant="v4",
        )


def build_block(kind):
    convolution = nn.Conv2d(4, 4, 3, padding=1, bias=False)
    functions = {
        "plain": lambda module, x: module.convolution(x).relu(),
        "residual": lambda module, x: functional.selu(x + module.convolution(x)),
        "in place": lambda module, x: module.convolution(x).add_(x).relu_(),
        "channels": lambda module, x: torch.cat([x[:, :1], module.convolution(x)[:, 1:].tanh()], 1),
        "sideways": lambda module, x: torch.cat([module.convolution(x), x], -1),
        "max": lambda module, x: functional.max_pool2d(x, 3, 2, 1),
        "average": lambda module, x: functional.avg_pool2d(x, 3, 2, 1),
        "adaptive": lambda module, x: functional.adaptive_avg_pool2d(x, 3) - x.mean((2, 3), keepdim=True) / 2,
    }
    return FunctionModule(functions[kind], convolution=convolution)


@settings(derandomize=True, database=None, deadline=None, max_examples=120)
@given(
    st.lists(
        st.sampled_from(["plain", "residual", "in place", "channels", "sideways", "max", "average", "adaptive"]),
        max_size=6,
    ),
    st.sampled_from([None, "epsilon", "alpha-beta", "gamma"]),
    st.sampled_from(VARIANTS),
    st.integers(0, 1000),
)
def test_bias_free_networks_conserve_relevance(kinds, rule, variant, seed):
    def create_model():
        head = nn.AdaptiveMaxPool2d(2), nn.Flatten(), nn.Linear(16, 3, bias=False)
        return nn.Sequential(nn.Conv2d(2, 4, 1, bias=False), *map(build_block, kinds), *head)

    model = build_seeded(create_model, seed)
    x = sample_normal(3, 2, 7, 6, seed=seed)
    # Bounds that no pixel reaches: a unit whose inputs all sit on their bounds has nothing to share by.
    explanation = explain(model, x, variant=variant, rule=rule, epsilon=1e-12, bounds=(-9.0, 9.0), task="single-label")
    output = model(x).sum(1) if variant == "v1" else model(x).amax(1)
    torch.testing.assert_close(explanation.relevance.flatten(1).sum(1), output, rtol=1e-4, atol=1e-9)
