import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.cohort import (
    COHORT_SETTINGS,
    LABELS,
    SHORT_TRAINING,
    compute_outputs,
    generate_cohort,
    read_all_tables,
    read_notes,
    read_record,
    read_result,
    run_without_report,
    write_cohort,
)
from tests.cohort import trained as trained
from tests.cohort import use_temporary_directory as use_temporary_directory
from tests.running import run_refused, run_xai
from xai_cli.commands import explain_lrp
from xai_cli.commands import relevance as relevance_module

ATTRIBUTES = ["fever", "cough", "age", "ward"]


@pytest.mark.parametrize("reference", ["data", "zero"])
def test_relevance_accounts_for_the_held_out_outputs(reference):
    frame = generate_cohort()
    directory = run_without_report(
        "explain-lrp",
        write_cohort(frame),
        *COHORT_SETTINGS,
        "split.kind=kfold",
        "split.folds=3",
        f"lrp.reference={reference}",
    )
    fold = read_result(directory, "model/split")["fold"]
    logits = np.choose(fold.to_numpy()[:, None], [compute_outputs(directory, frame, model) for model in range(3)])
    account = read_result(directory, "conservation").set_index(["variant", "row"])
    for variant, expected in (("v1", logits.sum(1)), ("v2", logits.clip(0).sum(1)), ("v4", logits.clip(0).sum(1))):
        terms, relevance = account.loc[variant], read_result(directory, f"relevance/{variant}").set_index("row")
        np.testing.assert_allclose(terms.loc[frame["case"], "output"], expected, atol=1e-4)
        np.testing.assert_allclose(
            relevance[ATTRIBUTES].sum(axis=1), terms.loc[relevance.index, "attributed"], atol=1e-4
        )
    assert account["residual"].abs().max() < 1e-3
    assert account.loc["v2"].loc[frame["case"], "explained"].tolist() == (logits > 0).any(1).tolist()
    v2, v3 = (read_result(directory, f"relevance/{variant}") for variant in ("v2", "v3"))
    assert list(v2) == ["row", "label", *ATTRIBUTES]
    is_predicted = account.loc["v3"].query("explained")["output"].to_numpy() > 0
    assert len(v3) == (logits.size if reference == "data" else (logits > 0).sum())
    np.testing.assert_allclose(v3[is_predicted].groupby("row")[ATTRIBUTES].sum(), v2[ATTRIBUTES], atol=1e-4)
    importance = read_result(directory, "importance").query("variant == 'v3'").set_index(["label", "attribute"])
    for label, cause in zip(LABELS, ("fever", "cough"), strict=True):
        expected = v3.query("label == @label")[ATTRIBUTES].mean()
        np.testing.assert_allclose(importance.loc[label, "mean_relevance"], expected, atol=1e-5)
        assert importance.loc[label, "mean_absolute"].idxmax() == cause


def test_rows_that_are_batched_by_their_label_count_keep_their_order_and_values(trained, monkeypatch):
    arguments = ("explain-lrp", "--from", trained, "lrp.reference=zero")
    expected = run_without_report(*arguments)
    monkeypatch.setattr(relevance_module, "_MIN_SORTED_ROWS", 2)
    actual = run_without_report(*arguments)
    for name in ("relevance/v1", "relevance/v3", "conservation"):
        pd.testing.assert_frame_equal(read_result(actual, name), read_result(expected, name), atol=1e-5)


def test_rows_and_labels_can_be_chosen(trained):
    split = read_result(trained, "predictions").set_index("row")["split"]
    held_out, seen = split.index[split == "test"].tolist(), split.index[split == "train"][0]
    options = ("explain-lrp", "--from", trained, "lrp.variants=v3", "lrp.labels=c*")
    v3 = read_result(run_without_report(*options, f"lrp.plot={seen}"), "relevance/v3")
    assert v3["row"].tolist() == sorted([*held_out, seen]) and set(v3["label"]) == {"cold"}
    assert (
        read_result(run_without_report(*options, "lrp.rows=all"), "relevance/v3")["row"].tolist()
        == split.index.tolist()
    )
    assert "Did you mean 'cold'" in run_refused(*options, "lrp.labels=colt")
    assert "limits.output_gb" in run_refused(*options, "limits.output_gb=1e-9")


def test_training_inline_equals_a_separate_training_run(trained):
    assert read_all_tables(run_without_report("explain-lrp", trained / "config.yaml", "out=.")) == read_all_tables(
        run_without_report("explain-lrp", "--from", trained)
    )


def test_rows_with_no_predicted_label_are_flagged(trained):
    directory = run_without_report(
        "explain-lrp", "--from", trained, write_cohort(generate_cohort(4, seed=1).assign(fever=35, cough=-3))
    )
    assert read_result(directory, "relevance/v2").empty and len(read_result(directory, "relevance/v1")) == 4
    assert read_result(directory, "conservation").query("variant == 'v2'")["explained"].tolist() == [False] * 4
    assert len(read_result(directory, "relevance/v3")) == 8
    against_zero = run_without_report("explain-lrp", "--from", trained, "data.path=data.csv", "lrp.rule=epsilon")
    assert read_result(against_zero, "relevance/v3").empty
    assert "4 of 4 rows have no predicted label" in read_notes(against_zero)


def test_a_single_label_table_explains_the_predicted_class():
    frame = generate_cohort().assign(ill=lambda frame: np.where(frame["flu"], "flu", "well")).drop(columns=LABELS)
    earlier = run_without_report("train-ml", write_cohort(frame), "data.labels=ill", *SHORT_TRAINING)
    predicted = read_result(earlier, "predictions").query("split == 'test'")["predicted"]
    assert (
        read_result(run_without_report("explain-lrp", "--from", earlier), "relevance/v2")["label"].tolist()
        == predicted.tolist()
    )


@pytest.mark.parametrize("command", ["train-ml", "explain-lrp"])
def test_special_characters_in_names_are_escaped(command):
    extra = dict(zip(["row", "label", "a/b", "[red]"], np.random.default_rng(0).normal(size=(4, 90)), strict=True))
    names = {"fever": "=SUM(A1)", "cough": "$x^$", "flu": "<b>x</b>", "cold": "split"}
    data = write_cohort(generate_cohort().assign(**extra).rename(columns=names))
    directory = run_xai(
        command, data, *SHORT_TRAINING, "data.id=case", "data.labels=['<b>x</b>', split]", "lrp.variants=v3"
    )
    assert "<b>x</b>" not in (directory / "report.html").read_text()
    for path in directory.rglob("*.csv"):
        cells = pd.read_csv(path, header=None, dtype=str)
        assert cells.iloc[0].is_unique and not cells.stack().str.startswith("=").any()
    if command == "explain-lrp":
        expected = ["'=SUM(A1)", "$x^$", "age", "ward", "row (attribute)", "label (attribute)", "a/b", "[red]"]
        assert list(read_result(directory, "relevance/v3")) == ["row", "label", *expected]


@pytest.fixture(scope="module")
def explained(trained):
    """A run with a report, cohorts, and a training row in `lrp.plot`. Returns the directory and that row."""
    split = read_result(trained, "predictions").set_index("row")["split"]
    training_row = split.index[split == "train"][0]
    options = (
        f"lrp.plot={training_row}",
        "data.cohorts=age",
        "lrp.labels=flu",
        "figures.dpi=72",
        f"out={trained.parent}",
    )
    return run_xai("explain-lrp", "--from", trained, *options), training_row


def load_references(directory):
    return pd.DataFrame(json.loads((directory / "model/references.json").read_text())["attributes"])


def test_base_value_is_the_mean_output_of_synthetic_training_summaries(trained, explained):
    directory, _ = explained
    references = load_references(directory)
    pd.testing.assert_frame_equal(references, load_references(trained))
    training = generate_cohort()[(read_result(trained, "predictions")["split"] == "train").to_numpy()]
    np.testing.assert_allclose(references[ATTRIBUTES[:3]].mean(), training[ATTRIBUTES[:3]].mean())
    assert not references["fever"].isin(generate_cohort()["fever"]).any()
    base_values = read_result(directory, "conservation").query("variant == 'v3'")["absorbed"]
    np.testing.assert_allclose(base_values, compute_outputs(directory, references)[:, 0].mean(), atol=1e-5)


def test_plotted_training_row_is_marked_and_in_no_summary(explained):
    directory, training_row = explained
    v3 = read_result(directory, "relevance/v3").set_index("row")[ATTRIBUTES]
    expected = v3.drop(training_row).abs().mean()
    ranking = read_result(directory, "ranking").set_index("attribute")
    np.testing.assert_allclose(ranking["mean_absolute"], expected, rtol=1e-5)
    assert ranking["rank"].tolist() == expected.rank(ascending=False).tolist()
    assert (ranking["low"] < expected).all() and (expected < ranking["high"]).all()
    importance = read_result(directory, "importance").query("variant == 'v3' and label == 'flu'")
    np.testing.assert_allclose(importance["mean_absolute"], expected, rtol=1e-5)
    assert training_row not in set(read_result(directory, "effects")["row"])
    assert f"{training_row} (used in training)" in (directory / "report.html").read_text()


def test_figure_tables_have_original_values_cohorts_and_outcomes(trained, explained):
    directory, _ = explained
    frame = generate_cohort().set_index("case")
    effects = read_result(directory, "effects").set_index("attribute")
    np.testing.assert_allclose(effects.loc["fever", "value"], frame.loc[effects.loc["fever", "row"], "fever"])
    assert effects.loc["ward", "category"].tolist() == frame.loc[effects.loc["ward", "row"], "ward"].tolist()
    assert effects.loc["fever", ["value", "relevance"]].corr().iloc[0, 1] > 0.9
    fever = effects.loc["fever"].set_index("row")["relevance"]
    by_age = read_result(directory, "cohort_ranking").query("attribute == 'fever'").set_index("value")["mean_absolute"]
    assert by_age["60 to 79"] == pytest.approx(fever[frame["age"] >= 60].abs().mean())
    assert read_result(directory, "rank_stability").query("attribute == 'fever'")["rank"].eq(1).all()
    examples = read_result(directory, "example_outputs").query("variant == 'v3'").set_index("row")
    probabilities = read_result(trained, "probabilities").set_index("row")["flu"]
    np.testing.assert_allclose(examples["probability"], probabilities[examples.index], atol=1e-5)
    assert examples["outcome"].tolist() == frame.loc[examples.index, "flu"].tolist()
    names = " ".join(path.name for path in (directory / "figures").iterdir())
    assert all(kind in names for kind in ("summary", "dependence", "stability", "cohorts", "waterfall", "ranking"))


def test_many_labels_explain_the_likely_ones_and_rank_all(monkeypatch):
    frame = generate_cohort()
    labels = {f"y{index}": 1 * (frame["fever"] > 38 + index / 5) for index in range(6)}
    arguments = (
        write_cohort(frame.drop(columns=LABELS).assign(**labels)),
        "data.labels=y*",
        "data.id=case",
        *SHORT_TRAINING,
    )
    complete = run_without_report("explain-lrp", *arguments)
    monkeypatch.setattr(explain_lrp, "MAX_LABELS_FOR_EVERY_ROW", 5)
    limited = run_without_report("explain-lrp", "--from", complete)
    account = read_result(complete, "conservation").query("variant == 'v3'")
    is_likely = (account["output"] > 0) | (account.groupby("row")["output"].rank(ascending=False) <= 3)
    expected = read_result(complete, "relevance/v3")[is_likely.to_numpy()].reset_index(drop=True)
    pd.testing.assert_frame_equal(read_result(limited, "relevance/v3"), expected, atol=1e-5)
    pd.testing.assert_frame_equal(read_result(limited, "ranking"), read_result(complete, "ranking"), atol=1e-5)


def test_run_without_references_gets_them_from_its_data_or_from_enough_new_rows():
    earlier = Path(__file__).parents[1] / "saved/table-run"
    frame = pd.read_csv(earlier.parent / "table.csv")
    command = "explain-lrp", "--from", earlier, "lrp.reference=data"
    assert "lrp.reference=zero" in run_refused(*command, write_cohort(frame[:19]))
    assert len(load_references(run_without_report(*command, write_cohort(frame[:20])))) == 4
    original = run_without_report(*command, f"data.path={earlier.parent / 'table.csv'}")
    assert read_record(original)["lrp"]["reference_source"] == "training"


def test_user_model_in_raw_units_gets_the_linear_shapley_values():
    Path("network.py").write_text(
        "import torch\n"
        "def build():\n"
        "    layer = torch.nn.Linear(2, 1)\n"
        "    layer.weight.data = torch.tensor([[2.0, -0.05]])\n"
        "    layer.bias.data = torch.tensor([-73.5])\n"
        "    return layer\n"
    )
    frame = generate_cohort(40)[["fever", "age"]]
    options = ("model.factory=network.py:build", "model.labels=flu", "model.task=single-label")
    directory = run_without_report("explain-lrp", write_cohort(frame), *options)
    expected = (frame - frame.mean()) * [2, -0.05]
    effects = read_result(directory, "effects").pivot(index="row", columns="attribute", values="relevance")
    np.testing.assert_allclose(effects.loc[frame.index.astype(str), ["fever", "age"]], expected, atol=1e-4)
    examples = read_result(directory, "example_outputs").query("variant == 'v3'")
    assert set(examples["label"]) == {"flu", "not flu"} and (examples["probability"] >= 0.5).all()
    assert "at least 20 rows" in run_refused("explain-lrp", write_cohort(frame[:5]), *options)
