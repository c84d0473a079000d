import numpy as np
import pytest
import torch
from scipy.optimize import nnls
from sklearn.decomposition import NMF

from xai_cli import InputError, factorize
from xai_cli.concepts import solver


def create_matrix(row_count=3000, channel_count=40, k=4, noise=0.3, seed=0, signed=False):
    generator = np.random.default_rng(seed)
    topics = generator.normal(size=(k, channel_count)) if signed else generator.gamma(0.4, size=(k, channel_count))
    x = generator.gamma(0.4, size=(row_count, k)) @ topics + noise * generator.normal(size=(row_count, channel_count))
    return (x if signed else x.clip(0)).astype(np.float32)


def compute_error(x, weights, topics):
    return np.linalg.norm(x - np.float64(weights) @ np.float64(topics)) / np.linalg.norm(np.float64(x))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("row_count", "k"), [(500, 1), (3000, 3), (20_000, 6)])
def test_error_is_within_a_thousandth_of_sklearns(row_count, k, monkeypatch):
    monkeypatch.setattr(solver, "BLOCK_ELEMENT_COUNT", 2**17)
    x = create_matrix(row_count, k=8)
    peer = NMF(k, init="nndsvda", max_iter=500, tol=1e-6, random_state=0)
    peer_error = compute_error(x, peer.fit_transform(x), peer.components_)
    result = factorize(x, k)
    assert compute_error(x, result.weights.numpy(), result.topics.numpy()) <= peer_error * 1.001
    assert result.error == pytest.approx(compute_error(x, result.weights.numpy(), result.topics.numpy()), rel=1e-3)


def test_factors_are_non_negative_of_unit_norm_and_in_order_of_mass():
    result = factorize(create_matrix(), 4)
    assert result.weights.min() >= 0 and result.topics.min() >= 0 and not result.signed
    assert result.topics.norm(dim=1).tolist() == pytest.approx([1] * 4, rel=1e-5)
    assert (result.weights.sum(0).diff() <= 0).all()


def test_signed_activations_leave_the_topics_free():
    x = create_matrix(noise=0, signed=True)
    result = factorize(x, 4)
    assert result.signed and result.topics.min() < 0 <= result.weights.min()
    assert compute_error(x, result.weights.numpy(), result.topics.numpy()) < 0.02


def test_projection_is_non_negative_least_squares():
    x = create_matrix(50)
    topics = factorize(x, 4).topics
    expected = np.stack([nnls(topics.T.double().numpy(), row.astype(float))[0] for row in x])
    np.testing.assert_allclose(solver.project(torch.from_numpy(x), topics), expected, atol=2e-3 * expected.max())


def fit_sparse(x, k, sparsity):
    blocks = [solver.Block(torch.from_numpy(x), torch.empty(0))]
    return solver.fit_blocks(lambda: blocks, blocks, k, x.shape[1], False, torch.Generator().manual_seed(0), sparsity)


def test_sparse_factors_minimize_the_penalized_error():
    x = create_matrix(200, 10)
    result = fit_sparse(x, 3, 0.2)
    factors = [factor.double().contiguous().requires_grad_() for factor in (result.weights, result.topics)]

    def compute_objective(weights, topics):
        residual = torch.from_numpy(x) - weights @ topics
        return (residual.square().sum() + 0.2 * (weights @ topics.norm(dim=1)).square().sum()) / (x**2).sum()

    fitted_objective = compute_objective(*factors).item()
    assert result.error**2 == pytest.approx(fitted_objective, rel=1e-3)
    optimizer = torch.optim.Adam(factors, 1e-3)
    for _ in range(300):
        optimizer.zero_grad()
        compute_objective(*factors).backward()
        optimizer.step()
        for factor in factors:
            factor.data.clamp_min_(0)
    assert compute_objective(*factors).item() > 0.999 * fitted_objective


def test_sparsity_gives_a_marker_the_evidence_that_comes_with_it():
    generator = np.random.default_rng(0)
    kinds = generator.choice(3, 3000, p=[0.5, 0.4, 0.1])
    # The channels are background, evidence and marker. The last kind of location has evidence and the marker.
    planted = np.array([[1, 0, 0], [0, 1, 0], [0, 0.6, 0.8]])
    x = planted[kinds] * generator.uniform(0.5, 2, (3000, 1)) + 0.1 * generator.normal(size=(3000, 3))
    plain, sparse = (fit_sparse(x.clip(0).astype(np.float32), 3, sparsity).topics for sparsity in (0, 0.2))
    assert sparse[sparse[:, 2].argmax(), 1] == pytest.approx(0.6, abs=0.05)
    assert plain[plain[:, 2].argmax(), 1] < 0.5


def test_a_dead_topic_is_restarted():
    x = torch.from_numpy(create_matrix(noise=0))
    start = factorize(x, 4).topics
    start[2:] = 0
    assert solver._Solver(lambda: [solver.Block(x, torch.empty(0))], start, 40, False).run_passes(1e-5, 300, 2) < 0.02


@pytest.mark.parametrize("x", [np.zeros((20, 5)), np.ones((20, 5)), 1e-9 * create_matrix(50), 1e9 * create_matrix(50)])
def test_degenerate_matrices_give_finite_factors(x):
    result = factorize(x, 3)
    assert result.weights.isfinite().all() and result.topics.isfinite().all() and result.error < 0.6


@pytest.mark.parametrize(("x", "k"), [(np.ones((4, 3)), 4), (np.ones((4, 3)), 0), (np.ones((2, 2, 2)), 1)])
def test_a_wrong_shape_or_count_is_refused(x, k):
    with pytest.raises(InputError, match="locations, channels"):
        factorize(x, k)


@pytest.mark.gpu
def test_cuda_agrees_with_the_cpu():
    x = torch.from_numpy(create_matrix())
    assert factorize(x.cuda(), 4).error == pytest.approx(factorize(x, 4).error, rel=1e-3)
