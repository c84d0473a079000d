import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.running import run_refused, run_xai
from xai_cli.attribution.image_methods import IMAGE_BASELINES
from xai_cli.datasets.images.synthetic import plant_shapes
from xai_cli.reporting.findings import collect_findings
from xai_cli.storage.run_directory import Run


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scorecard")
    data = [f"data.path={plant_shapes(directory, 120)}", f"data.masks={directory}/masks"]
    settings = ["model.name=small-cnn", "model.size=32", "lrp.max_images=16", "perturb.steps=2"]
    return run_xai("train-ml", *data, *settings, f"out={directory}/runs", report=False)


def run_from(command, source, *settings, report=False):
    return run_xai(command, "--from", source, *settings, f"out={source.parent}", report=report)


@pytest.fixture(scope="module")
def evaluated_run(trained_run):
    return run_from("perturb-eval", trained_run, "perturb.replacements=mean", "perturb.sanity_images=6", report=True)


def read_choice(run_directory):
    return json.loads((run_directory / "model/lrp_rule.json").read_text())


def test_scorecard_separates_lrp_from_random_maps(evaluated_run):
    table = pd.read_csv(evaluated_run / "scorecard.csv").set_index(["metric", "method"])
    assert set(table.index.unique("method")) == {"lrp", "random", *IMAGE_BASELINES}
    assert table.groupby("metric")["rows"].max().to_dict() == (
        dict.fromkeys(["srg", "road", "localisation"], 16) | dict.fromkeys(["randomisation", "other_class"], 6)
    )
    assert table.at[("srg", "random"), "low"] < 0 < table.at[("srg", "random"), "high"]
    assert table.loc[[("srg", "random"), ("localisation", "random")], "verdict"].tolist() == [1, 1]
    srg = table.loc["srg"]
    np.testing.assert_allclose((srg.at["lrp", "value"] - srg["value"]).drop("lrp"), srg["lead"].drop("lrp"), atol=1e-6)
    assert (evaluated_run / "figures/scorecard.png").is_file()
    assert "On the patch-removal test" in " ".join(collect_findings(Run.open(evaluated_run)))


def test_auto_rule_is_chosen_on_training_images_and_reused(trained_run, evaluated_run, monkeypatch):
    choice = read_choice(evaluated_run)
    splits = pd.read_csv(trained_run / "predictions.csv", index_col="file")["split"]
    assert set(splits[choice["image_names"]]) == {"train"}
    finalists = pd.read_csv(evaluated_run / "rule_selection.csv", index_col="rule").query("images == 16")
    assert finalists["srg"].idxmax() == choice["rule"]
    monkeypatch.setattr("xai_cli.commands.rule_choice.select_rule", None)  # a second selection would raise
    reused = run_from("explain-lrp", evaluated_run, "lrp.max_images=2")
    explicit = run_from("explain-lrp", trained_run, "lrp.max_images=2", f"lrp.rule={choice['rule']}")
    assert Run.open(reused).record["lrp"]["rule"] == choice["rule"]
    assert (reused / "relevance/v2.csv").read_bytes() == (explicit / "relevance/v2.csv").read_bytes()
    assert not (explicit / "rule_selection.csv").exists()


def test_selection_images_are_never_scored(evaluated_run):
    settings = ["lrp.rows=all", "lrp.max_images=120", "perturb.baselines=[]", "perturb.sanity_images=0", "perturb.k=1"]
    settings.append("perturb.replacements=mean")
    table = pd.read_csv(run_from("perturb-eval", evaluated_run, *settings) / "scorecard.csv")
    assert set(table["rows"]) == {120 - len(read_choice(evaluated_run)["image_names"])}


def test_baseline_maps_are_drawn_at_the_images_size_and_contrast(trained_run, evaluated_run, tmp_path):
    source = min(trained_run.parents[1].glob("images/**/*.png"))
    image = Image.open(source).convert("L").resize((700, 300)).transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    image.save(tmp_path / "new.png")
    settings = [f"data.path={tmp_path}", "data.masks=null", f"lrp.baselines=[{','.join(IMAGE_BASELINES)}]"]
    run_directory = run_from("explain-lrp", evaluated_run, *settings)
    maps = pd.read_csv(run_directory / "maps.csv", index_col="variant")
    assert list(maps.index) == ["v2", *IMAGE_BASELINES]
    overlay = np.asarray(Image.open(run_directory / maps.at["v2", "heatmap"]))[:300]
    is_unpainted = np.ptp(overlay, axis=2) == 0
    assert is_unpainted.shape == (300, 700)
    assert np.abs(overlay[..., 0] - np.asarray(image, dtype=int))[is_unpainted].max() <= 2


def test_one_new_image_is_replaced_from_the_training_summary(trained_run, tmp_path, monkeypatch):
    source = min(trained_run.parents[1].glob("images/**/*.png"))
    (tmp_path / "new").mkdir()
    Image.open(source).transpose(Image.Transpose.ROTATE_90).save(tmp_path / "new/new.png")
    settings = [f"data.path={tmp_path}/new", "data.masks=null", "lrp.variants=v3"]
    for has_summary in (True, False):
        if not has_summary:  # as in a format 1 run
            monkeypatch.setattr("xai_cli.pipeline.replacement_sources.SUMMARY_FILE", "absent")
        run = Run.open(run_from("explain-lrp", trained_run, *settings))
        before, after = pd.read_csv(run.path / "spot_check.csv").query("ranking == 'v3'")["output"]
        assert after < before
        assert "per-label ranking by relevance was tested on too few" in " ".join(collect_findings(run))
        assert any("no training images" in note for note in run.record["notes"]) != has_summary
        assert not (run.path / "rule_selection.csv").exists()


def test_unknown_baseline_is_refused(trained_run):
    assert "grad-cam" in run_refused("explain-lrp", "--from", trained_run, "lrp.baselines=lime")
