import pandas as pd
import pytest

from xai_cli.reporting.sections import perturbation, scorecard
from xai_cli.reporting.sections.verdicts import describe_spot_check
from xai_cli.storage.csv_tables import write_table


def write_results(run, verdicts, row_count=50, stem="perturbation"):
    """Write curves, and the comparisons of V2 given as `{(baseline, replacement): verdict}`."""
    common = {"k": 5, "rows": row_count}
    curves = [
        {"ranking": ranking, "replacement": replacement, "flip_rate": value, "output": value} | common
        for replacement in ("uniform", "mean")
        for ranking, value in (("v2", 0.32), ("random", 0.3))
        if any(key[1] == replacement for key in verdicts)
    ]
    gain = {"ranking": "v2", "measure": "flip_rate", "gain": 0.02, "low": 0.01, "high": 0.03} | common
    pairs = [{"baseline": key[0], "replacement": key[1], "verdict": value} | gain for key, value in verdicts.items()]
    write_table(run.path / f"{stem}.csv", pd.DataFrame(curves))
    write_table(run.path / f"{stem}_pairs.csv", pd.DataFrame(pairs))


@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        (
            {("random", "uniform"): 1},
            "ranking by relevance beats random order. Replacing its top 5 attributes by random values",
        ),
        ({("random", "uniform"): 1}, "its lead is 2.00 percentage points (95% interval 1.00 to 3.00)"),
        ({("random", "mean"): 0}, "did not clearly beat random order"),
        ({("random", "mean"): -1}, "did worse than random order"),
        ({("random", "uniform"): 1, ("random", "mean"): 0}, "mixed results"),
        ({("random", "mean"): 1, ("gradient-x-input", "mean"): -1}, "V2 was worse than gradient × input"),
    ],
)
def test_sentences_follow_paired_verdicts(bare_run, verdicts, expected):
    write_results(bare_run, verdicts)
    assert expected in " ".join(perturbation.list_findings(bare_run))


def test_few_rows_or_missing_pairs_give_no_verdict(bare_run):
    write_results(bare_run, {("random", "mean"): 1}, row_count=2)
    assert "too few rows" in perturbation.list_findings(bare_run)[0]
    write_results(bare_run, {("random", "mean"): 1})
    (bare_run.path / "perturbation_pairs.csv").unlink()
    assert "no paired comparison" in perturbation.list_findings(bare_run)[0]


def test_spot_check_is_not_offered_as_evidence_for_the_model(bare_run):
    assert "No explanation could be checked" in describe_spot_check(bare_run)[0]
    write_results(bare_run, {("random", "mean"): 1}, stem="spot_check")
    assert "no evidence that the model is right" in describe_spot_check(bare_run)[0]


def test_scorecard_names_winning_baselines_and_insensitive_maps(bare_run):
    rows = [
        ("lrp", "srg", 0.3, None),
        ("grad-cam", "srg", 0.5, -1),
        ("random", "srg", 0.0, 1),
        ("lrp", "randomisation", 0.8, None),
        ("lrp", "other_class", 0.05, None),
    ]
    table = pd.DataFrame(rows, columns=["method", "metric", "value", "verdict"])
    write_table(bare_run.path / "scorecard.csv", table.assign(rows=20))
    comparison, warning = scorecard.list_findings(bare_run)
    assert "better than a random map (0.00), and worse than Grad-CAM (0.50). Grad-CAM won" in comparison
    assert "when another label is explained" in warning
