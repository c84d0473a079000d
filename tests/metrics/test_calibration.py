import numpy as np
import pytest
import torch
from scipy.special import expit, softmax
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from xai_cli.metrics.calibration import choose_thresholds, fit_calibration, fit_logistic_lines
from xai_cli.metrics.probabilities import compute_calibration_slope, evaluate_probabilities
from xai_cli.models.probabilities import compute_log_odds


def draw_calibrated(row_count=4000, intercepts=(0, -1, -3), seed=0, spread=1.5):
    """Return labels and their true logits."""
    generator = np.random.default_rng(seed)
    logits = spread * generator.standard_normal((row_count, len(intercepts))) + intercepts
    return 1.0 * (generator.random(logits.shape) < expit(logits)), logits


def test_logistic_lines_equal_scikit_learn_on_known_rows():
    truth, logits = draw_calibrated(300)
    truth[:100] = np.nan
    for label, parameters in enumerate(fit_logistic_lines(truth, 3 * logits + 4).T):
        peer = LogisticRegression(alpha=1e-9, tol=1e-10).fit(3 * logits[100:, [label]] + 4, truth[100:, label])
        assert parameters == pytest.approx([peer.coef_[0, 0], peer.intercept_[0]], abs=1e-3)


def test_calibration_recovers_true_probabilities():
    truth, logits = draw_calibrated()
    outputs = 2.5 * logits + [1, -2, 3]
    scale, offset = fit_calibration(truth, outputs, is_exclusive=False)
    assert np.abs(expit(scale * outputs + offset) - expit(logits)).mean(0).max() < 0.015


def test_calibration_of_noise_gives_prevalence_and_keeps_ranking():
    truth, _ = draw_calibrated()
    truth[:, 2] = 0
    noise = np.random.default_rng(1).standard_normal(truth.shape)
    scale, offset = fit_calibration(truth, noise, is_exclusive=False)
    assert (scale > 0).all()
    assert np.abs(expit(scale * noise + offset) - truth.mean(0)).mean(0).max() < 0.025


def test_temperature_recovers_true_scale():
    generator = np.random.default_rng(0)
    logits = 2 * generator.standard_normal((3000, 4))
    truth = generator.multinomial(1, softmax(logits, 1)).astype(float)
    scale, offset = fit_calibration(truth, 4 * logits, is_exclusive=True)
    assert scale == pytest.approx([0.25] * 4, rel=0.08)
    assert not offset.any()


def test_threshold_nearly_maximises_f1_on_new_rows():
    truth, logits = draw_calibrated(20_000, spread=2.5)
    thresholds = choose_thresholds(draw_calibrated(500, seed=1, spread=2.5)[1], truth.mean(0))
    for label, threshold in enumerate(thresholds):
        precision, recall, _ = metrics.precision_recall_curve(truth[:, label], logits[:, label])
        best_f1 = (2 * precision * recall / (precision + recall + 1e-12)).max()
        assert metrics.f1_score(truth[:, label], logits[:, label] > threshold) > best_f1 - 0.01


def test_threshold_of_uninformative_model_flags_few_rows():
    truth, logits = draw_calibrated(1000, (-3, 1, -3, -30), spread=0.01)
    logits[:, 2] = -3
    flagged_shares = (logits > choose_thresholds(logits, truth.mean(0))).mean(0)
    assert 0 < flagged_shares[0] <= 2 * truth[:, 0].mean() + 0.001
    assert flagged_shares[1] < 0.9
    assert not flagged_shares[2:].any()


def test_probability_metrics_equal_scikit_learn():
    truth, logits = draw_calibrated(400)
    logits = logits.round(1)
    overall, by_label = evaluate_probabilities(truth, logits, np.arange(400))
    np.testing.assert_allclose(by_label["auprc"], metrics.average_precision_score(truth, logits, average=None))
    assert overall.at["brier_score", "value"] == pytest.approx(
        metrics.brier_score_loss(truth.ravel(), expit(logits).ravel())
    )
    assert overall.at["brier_score", "baseline"] == pytest.approx(truth.var(0).mean())
    assert ((overall["low"] < overall["value"]) & (overall["value"] < overall["high"])).all()


def test_calibration_slope_interval_covers_truth_with_repeated_patients():
    covered_count = 0
    for seed in range(200):
        truth, logits = (values.repeat(3, 0) for values in draw_calibrated(150, seed=seed))
        _, low, high = compute_calibration_slope(truth, 2 * logits, np.arange(450) // 3)
        covered_count += low < 0.5 < high
    assert 180 <= covered_count < 200


def test_log_odds_of_classes_equal_softmax_and_stay_finite():
    outputs = torch.tensor([[1.0, 0, -2], [900, 0, 5]])
    log_odds = compute_log_odds(outputs, {"calibration": torch.tensor([[[0.5] * 3, [0] * 3]])}, 0, "single-label")
    torch.testing.assert_close(log_odds.sigmoid().float(), (outputs / 2).softmax(1))
    assert log_odds.isfinite().all()


def test_hinge_output_estimates_two_p_minus_one():
    log_odds = compute_log_odds(torch.tensor([[-0.9, 0, 0.5]]), {"weight0": torch.ones(1)}, 0, "multi-label")
    assert log_odds.sigmoid()[0].tolist() == pytest.approx([0.05, 0.5, 0.75], abs=1e-6)
