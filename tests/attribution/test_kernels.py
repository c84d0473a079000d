import pytest
import torch
from torch.nn import functional

from tests.attribution.networks import assert_near, build_mlp, sample_normal
from xai_cli import backend, explain


@pytest.fixture(autouse=True)
def enable_onednn(monkeypatch):
    monkeypatch.setattr(backend, "_HAS_AVX512", True)
    monkeypatch.setattr(backend, "_HAS_AVX2", True)


@pytest.mark.parametrize("grad", [False, True])
def test_large_products_take_any_layout_and_keep_gradients(grad):
    x = sample_normal(300, 3, 200).transpose(0, 1)
    weight = sample_normal(200, 260)[:, ::2].T
    bias = sample_normal(260)[::2]
    single = [part.float() for part in (sample_normal(300, 3, 200), sample_normal(200, 260), sample_normal(260))]
    with torch.set_grad_enabled(grad):
        actual = backend.apply_linear(single[0].requires_grad_().transpose(0, 1), single[1][:, ::2].T, single[2][::2])
    assert_near(actual, x @ weight.T + bias, 1e-6)
    assert not grad or torch.autograd.grad(actual.sum(), single[0])[0].allclose(weight.sum(0).float(), atol=1e-4)


@pytest.mark.parametrize("variant", ["v1", "v3"])
def test_a_large_float32_batch_agrees_with_float64(variant):
    x = sample_normal(700, 120)
    options = {"variant": variant, "labels": [5, 1] if variant == "v3" else None, "epsilon": 0.01}
    model = build_mlp((120, 240, 202, 101))
    expected = explain(model, x, **options).relevance
    assert_near(explain(model.float(), x, **options).relevance, expected, 1e-5)


@torch.no_grad()
def test_the_kernels_equal_torch():
    left = sample_normal(64, 512).float()
    right = sample_normal(1024, 512, seed=2).float()
    expected = left.double() @ right.double().T
    assert_near(backend.multiply_transposed(left, right), expected, 1e-6)
    with backend.FastKernelMode():
        assert_near(functional.linear(left, right), expected, 1e-6)
