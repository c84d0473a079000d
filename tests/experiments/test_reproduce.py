import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import timm

from xai_cli.errors import InputError
from xai_cli.experiments import drift, lrp_paper, reproduce
from xai_cli.experiments.batch import BatchSpec, start_batch
from xai_cli.experiments.lrp_paper.regression import add_regression_measurements
from xai_cli.experiments.papers import Claim, PaperDataset, PaperResults, Verdict
from xai_cli.experiments.typeset import save_table
from xai_cli.reporting.plots.papers import draw_figures
from xai_cli.storage.csv_tables import read_table
from xai_cli.storage.files import get_config_directory
from xai_cli.storage.run_directory import Run
from xai_cli.storage.schemas.experiments import REFERENCE

SMALL_SETTINGS = [
    "seed=0",
    "train.epochs=1",
    "train.members=1",
    "data.sample=150",
    "perturb.steps=1",
    "perturb.repeats=1",
]


@pytest.fixture
def reference(working_directory, monkeypatch):
    """An empty reference instead of the committed one, and no data but the bundled yeast."""
    monkeypatch.setenv("XAI_DATA_DIR", str(working_directory / "nothing"))
    monkeypatch.setattr(reproduce, "get_config_directory", lambda: working_directory)
    path = working_directory / "paper" / "lrp" / "reference.csv"
    path.parent.mkdir(parents=True)
    path.write_text(",".join(REFERENCE.columns) + "\n")
    return path


def check_lrp(arguments=(), require=(), only=(), resume=None):
    run, passed = reproduce.run_reproduction("lrp", list(arguments), True, list(require), list(only), resume)
    return run, passed, " ".join(json.loads((run / "run.json").read_text())["findings"])


def test_the_check_passes_on_the_reference_it_wrote_and_fails_on_any_other(reference, executed_jobs):
    run, passed, findings = check_lrp(SMALL_SETTINGS)
    assert not passed and "No row of the reference could be made" in findings
    assert (
        "scene is absent. Download it with `xai data fetch scene`" in findings
        and "not the paper's settings" in findings
    )
    table = read_table(run / "tables" / "table-2.csv").set_index(["data", "variant"])
    assert table["published"]["yeast", "V4"] == 0.11 and table["defaults_mean"]["yeast"].notna().all()
    assert table["defaults_mean"]["scene (absent)"].isna().all()
    draw_figures(Run.open(run))
    assert {file.stem for file in run.glob("figures/*")} == {"table-2", "figure-5", "figure-6", "figure-7"}

    shutil.copy(run / "reference.csv", reference)
    assert check_lrp(resume=run, require=["yeast"])[1]
    rows = drift.read_reference(reference)
    rows.loc[rows["measure"] == "absolute_v2", "value"] *= 2
    rows.to_csv(reference, index=False)
    executed_jobs.clear()
    _, passed, findings = check_lrp(resume=run)
    assert not passed and "relevance, yeast, alpha-beta, absolute_v2" in findings and not executed_jobs


@pytest.mark.slow
def test_committed_reference_holds_and_detects_a_small_change_of_a_rule(executed_jobs):
    committed = drift.read_reference(get_config_directory() / "paper" / "lrp" / "reference.csv")
    rows = check_yeast(committed, {}, {"paper", "epsilon", "alpha-beta", "gamma"})
    assert set(rows["outcome"]) == {"ok"} and set(rows["table"]) == {"relevance", "perturbation", "continuity"}
    rows = check_yeast(committed, {"lrp.gamma": 0.26}, {"epsilon", "gamma"})
    assert set(rows["settings"][rows["outcome"] == "drift"]) == {"gamma"}
    rows = check_yeast(committed, {"lrp.alpha": 0.51, "lrp.beta": 0.49}, {"epsilon", "paper"})
    assert set(rows["table"][rows["outcome"] == "drift"]) == {"relevance", "perturbation", "continuity"}


def check_yeast(committed, overrides, recipes):
    """Return the compared rows of the check jobs on yeast whose recipe is in `recipes`."""
    dataset = lrp_paper.PAPER.find_dataset("yeast")
    jobs = lrp_paper.PAPER.plan_jobs(dataset, overrides, [0])
    jobs = [job for job in jobs if job.keys["part"] == "check" and job.keys["recipe"] in recipes]
    results = PaperResults()

    def summarize_jobs(run, outcomes):
        run.record["findings"] = []
        add_regression_measurements(results, outcomes)

    start_batch(BatchSpec("reproduce", "lrp", jobs[0].config, jobs, {}), summarize_jobs)
    digest = committed["digest"][committed["data"] == "yeast"].iloc[0]
    actual = reproduce._build_measurement_table(results.measurements, {"yeast": digest})
    return drift.compare_measurements(actual, committed).dropna(subset="value")


def test_with_no_data_nothing_succeeds(reference, executed_jobs):
    assert not check_lrp(only=["scene"])[1]
    assert not reproduce.run_reproduction("concepts", [], False, [], [], None)[1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"require": ["emotions"]}, "emotions is absent"),
        ({"require": ["yeast"], "only": ["scene"]}, "leaves it out"),
        ({"only": ["yest"]}, "Did you mean 'yeast'"),
        ({"arguments": ["train.lr=1,2"]}, "seed alone"),
        ({"arguments": ["data.name=yeast"]}, "--only"),
    ],
)
def test_bad_calls_are_refused_before_any_job(reference, call, message):
    with pytest.raises(InputError, match=message):
        check_lrp(**call)
    assert not Path("runs").exists()


def build_reference(*lines):
    return pd.DataFrame([("t", data, digest, "s", *rest) for data, digest, *rest in lines], columns=REFERENCE.columns)


def test_rows_are_compared_by_digest_within_the_reference_s_tolerance():
    expected = build_reference(*(("a", "1", name, 1.0, 0.1) for name in "uvw"), ("b", "2", "u", 1.0, 0.1))
    actual = build_reference(("a", "1", "u", 0.9, 0), ("a", "1", "v", 1.11, 9), ("b", "3", "u", 1.0, 0))
    compared = drift.compare_measurements(actual, expected)
    assert list(compared["outcome"]) == ["ok", "drift", "missing", "not made", "no reference"]
    verdicts = [drift.evaluate_check(compared.iloc[indices], [])[0] for indices in ([0, 3, 4], [0, 1], [0, 2], [3, 4])]
    assert verdicts == [True, False, False, False]
    assert not drift.evaluate_check(compared.iloc[[0, 3, 4]], ["b"])[0]


def test_claim_row_names_only_the_stand_ins_it_rests_on():
    datasets = [PaperDataset("a", "a", ""), PaperDataset("b", "b-sample", ""), PaperDataset("c", "c-sample", "")]
    claims = [Claim("", "", "", Verdict(True, "", names)) for names in (["a"], ["a", "b-sample"])]
    assert list(reproduce._build_claim_table(claims, datasets)["stand_in"]) == ["", "b-sample for b"]


def test_tables_are_escaped_for_markdown_and_latex(working_directory):
    save_table(
        working_directory, "t", pd.DataFrame({"the_name": [r"a|b & 5% \x_<i>"], "qe_mean": [0.5], "qe_std": [0.25]})
    )
    markdown, latex = ((working_directory / "tables" / f"t.{end}").read_text().splitlines() for end in ("md", "tex"))
    assert markdown == ["| the name | qe |", "| --- | --- |", r"| a\|b \& 5% \\x\_\<i\> | 0.500 ± 0.250 |"]
    assert latex[4] == r"a\textbar{}b \& 5\% \textbackslash{}x\_\textless{}i\textgreater{} & 0.500 $\pm$ 0.250 \\"


@pytest.mark.slow
def test_the_concepts_paper_on_a_download_as_it_unpacks(executed_jobs, shared, working_directory, monkeypatch):
    (working_directory / "data" / "images").mkdir(parents=True)
    (working_directory / "data" / "TBX11K").symlink_to(shared / "images" / "layouts" / "TBX11K")
    for name in ("tb-india", "mpox", "voc7"):
        (working_directory / "data" / "images" / name).symlink_to(shared / "images" / name)
    monkeypatch.setenv("XAI_DATA_DIR", str(working_directory / "data"))
    timm.models._hub.save_for_hf(timm.create_model("resnet10t", num_classes=0), "backbone", safe_serialization=True)
    small = [f"model.name=local-dir:{working_directory}/backbone", "model.size=64", "concepts.evidence_images=4"]
    run, succeeded = reproduce.run_reproduction("concepts", small, False, ["tbx11k"], [], None)
    assert succeeded and list(read_table(run / "tables" / "data.csv")["used"]) == [
        "tbx11k",
        "tbx11k-boxes",
        "mpox",
        "voc7",
    ]
    draw_figures(Run.open(run))
    assert {file.stem for file in run.glob("figures/*")} == {f"figure-{number}" for number in range(2, 7)}
