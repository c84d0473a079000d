import contextlib
import copy

import numpy as np
import pytest
import torch
from torch import nn

from tests.attribution.networks import (
    RULES,
    VARIANTS,
    FunctionModule,
    assert_conserved,
    assert_near,
    build_cnn,
    build_mlp,
    sample_normal,
)
from xai_cli import InputError, continuity, explain, perturb
from xai_cli.attribution import batching


def test_arrays_of_any_type_and_layout_are_accepted():
    model = build_mlp()
    x = np.arange(-12, 12).reshape(4, 6)
    expected = explain(model, torch.tensor(x, dtype=torch.float64)).relevance
    for inputs in (x, x.tolist(), x.astype(np.float32), np.asfortranarray(x), x[::-1].copy()[::-1]):
        assert_near(explain(model, inputs).relevance, expected)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_any_grad_mode_and_a_training_model_give_the_same_and_change_nothing(mode):
    model = build_cnn()
    x = sample_normal(4, 3, 16, 16)
    expected = explain(model, x).relevance
    curves = perturb(model, x, expected, ks=[3], repeats=1)
    model.train()[1].bias.requires_grad_(False)
    model[2].eval()
    before = copy.deepcopy(model)
    with mode():
        inputs = x.clone()
        assert_near(explain(model, inputs).relevance, expected)
        assert perturb(model, inputs, expected, ks=[3], repeats=1).equals(curves)
    assert inputs.equal(x)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    assert [(p.requires_grad, p.grad) for p in model.parameters()] == [
        (p.requires_grad, None) for p in before.parameters()
    ]


def test_a_model_made_in_inference_mode():
    x = sample_normal(4, 3, 16, 16)
    with torch.inference_mode():
        assert_near(explain(build_cnn(), x).relevance, explain(build_cnn(), x.numpy(), variant="v3").relevance.sum(1))


def test_a_model_that_overwrites_its_input_does_not_reach_the_caller():
    x = sample_normal(3, 6)
    explanation = explain(FunctionModule(lambda module, x: module.inner(x.mul_(2)), inner=build_mlp()), x)
    assert x.equal(sample_normal(3, 6))
    assert_near(explanation.relevance, explain(build_mlp(), 2 * x).relevance)


@pytest.mark.parametrize("rule", [None, *RULES])
def test_a_single_row_equals_that_row_in_a_batch(rule):
    for model, x in ((build_mlp(), sample_normal(5, 6)), (build_cnn(), sample_normal(5, 3, 16, 16))):
        together = explain(model, x, variant="v1", rule=rule).relevance
        assert_near(explain(model, x[3:4], variant="v1", rule=rule).relevance, together[3:4])


@pytest.mark.parametrize("variant", VARIANTS)
def test_large_inputs_are_batched(variant):
    model = build_mlp((64, 128, 6)).float()
    x = sample_normal(40_000, 64).float()
    batch_sizes = []
    x = x[(model(x) > 0).sum(1).argsort()]  # so that later batches need more V3 slots
    model.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    all_rows = explain(model, x, variant=variant, epsilon=0.01)
    assert sum(batch_sizes) == len(x)
    assert max(batch_sizes) < len(x) / 2
    assert_conserved(all_rows, 1e-5)
    sampled_rows = explain(model, x[499::500], variant=variant, epsilon=0.01)
    assert_near(all_rows.relevance[499::500], sampled_rows.relevance, 1e-4)
    assert all_rows.explained[499::500].equal(sampled_rows.explained)
    assert variant != "v3" or all_rows.labels[499::500].equal(sampled_rows.labels)


def test_labels_that_do_not_fit_at_once_are_explained_in_groups(monkeypatch):
    model = build_cnn()
    x = sample_normal(3, 3, 16, 16)
    labels = [4, 0, 2]
    expected = torch.stack([explain(model, x, variant="v3", labels=[label]).relevance[:, 0] for label in labels], 1)
    monkeypatch.setattr(batching, "_choose_slot_count", lambda *_: 2)
    explanation = explain(model, x, variant="v3", labels=labels)
    assert_near(explanation.relevance, expected)
    assert_near(explanation.account.output, model(x)[:, labels])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variant": "v5"}, "v1, v2, v3, v4"),
        ({"rule": "epsilom"}, "Did you mean 'epsilon'"),
        ({"rule": "alpha-beta", "alpha": 2, "beta": 2}, "alpha − beta = 1"),
        ({"labels": [0]}, "variant='v3'"),
        ({"variant": "v3", "labels": [4]}, "0 to 3"),
        ({"layer_rules": {"head": "gamma"}}, "No layer with weights matches 'head'"),
        ({"task": "regression"}, "single-label"),
        ({"granule": "min"}, "sum, mean or max"),
        ({"epsilon": 0}, "above 0"),
    ],
)
def test_bad_arguments_name_the_remedy(options, message):
    with pytest.raises(InputError, match=message):
        explain(build_mlp(), sample_normal(2, 6), **options)


@pytest.mark.parametrize(
    ("model", "message"),
    [(FunctionModule(lambda _, x: (x, x)), "returns a tuple"), (nn.Unflatten(1, (2, 3)), r"\(rows, labels\)")],
)
def test_a_model_that_is_no_classifier_is_refused(model, message):
    with pytest.raises(InputError, match=message):
        explain(model, sample_normal(2, 6))


@pytest.mark.gpu
@pytest.mark.parametrize("rule", [None, *RULES])
@pytest.mark.parametrize("variant", VARIANTS)
def test_cuda_relevance_equals_the_cpu(variant, rule):
    for create_model, x in ((build_mlp, sample_normal(50, 6)), (build_cnn, sample_normal(4, 3, 16, 16))):
        expected, actual = (
            explain(model, x, variant=variant, rule=rule) for model in (create_model(), create_model().cuda())
        )
        assert_near(actual.relevance, expected.relevance, 1e-7)


@pytest.mark.gpu
def test_cuda_measurements_equal_the_cpu():
    x = sample_normal(1500, 6)
    relevance = explain(build_mlp(), x).relevance
    assert continuity(x.cuda(), relevance.cuda()).qe == pytest.approx(continuity(x, relevance).qe)
    expected, actual = (perturb(model, x, relevance, repeats=2) for model in (build_mlp(), build_mlp().cuda()))
    np.testing.assert_allclose(actual.output, expected.output, rtol=1e-7)
