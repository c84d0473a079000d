import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.commands.concept_runs import FAST, read_record, read_table, run_command, write_factory
from tests.running import run_refused
from xai_cli.datasets.images.synthetic import SHAPES, plant_shapes

METHODS = ["nmfx", "eclad", "oramas"]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("concepts")
    manifest_path = plant_shapes(directory / "shapes", 180, size=32)
    manifest = pd.read_csv(manifest_path)
    manifest["site"] = np.where(manifest["class"] == "disc", "north", "south")
    manifest["shift"] = np.random.default_rng(0).choice(["day", "night"], len(manifest))
    manifest.to_csv(manifest_path, index=False)
    return directory


@pytest.fixture(scope="module")
def concept_run(directory):
    data = [
        f"data.path={directory}/shapes/labels.csv",
        f"data.masks={directory}/shapes/masks",
        "data.cohorts=[site,shift]",
    ]
    settings = ["concepts.k=4", f"concepts.method=[{','.join(METHODS)}]", "concepts.names={2: second}"]
    limits = ["concepts.heatmaps=2", "concepts.evidence_images=60", "concepts.pixel_images=12"]
    return run_command(
        directory, "extract-concepts", *data, "model.name=small-cnn", "model.size=32", *settings, *limits, report=True
    )


@pytest.fixture(scope="module")
def user_settings(directory):
    return [f"data.path={directory}/shapes/labels.csv", *write_factory(directory)]


def test_each_shape_has_a_concept_that_the_classifier_uses_for_it(concept_run):
    assert read_record(concept_run)["concepts"]["supervision"] == "model"
    top = read_table(concept_run, "concepts").query("method == 'nmfx'").sort_values("rank")
    assert set(top["class"]) == set(SHAPES) and top["class"].equals(top["effect_class"])
    assert top["effect"].is_monotonic_decreasing and top["effect_significant"].iloc[0]
    metrics = read_table(concept_run, "metrics").query("method == 'nmfx'").set_index("metric")
    assert metrics.loc["predictions_kept", "baseline"] >= 1 / 3  # the commonest of three classes
    assert metrics.loc[["deletion_gain", "predictions_kept"], "verdict"].tolist() == [1, 1]
    assert metrics.loc[["predictions_kept", "predictions_kept_without_evidence"], "value"].min() > 0.9


def test_pixel_edits_confirm_the_layer_and_their_control_does_not(concept_run):
    changes = read_table(concept_run, "interventions").query("method == 'nmfx'").groupby("metric")["change"].mean()
    assert changes["pixel_insertion_probability"] > 0.2 > changes["pixel_control_probability"]
    assert changes["pixel_removal_probability"] < -0.2


def test_only_the_confounded_cohort_is_linked(concept_run):
    links = read_table(concept_run, "concept_cohorts").query("method == 'nmfx' and linked")
    disc = read_table(concept_run, "concepts").query("method == 'nmfx' and `class` == 'disc'")["concept"].item()
    assert set(links["column"]) == {"site"} and disc in links.query("value == 'north'")["concept"].tolist()
    assert "follows “site”" in (concept_run / "report.html").read_text(encoding="utf-8")


def test_all_methods_share_the_outputs(concept_run):
    tables = ("concepts", "metrics", "importance", "interventions", "curves", "crops", "concept_classes")
    for name in (*tables, "gallery/concept_maps"):
        assert set(read_table(concept_run, name)["method"]) == set(METHODS)
    scores = read_table(concept_run, "scores")
    assert list(scores) == ["file", "split", "concept_1", "concept_2", "concept_3", "concept_4"]
    heatmaps = [sorted(path.name for path in (concept_run / "heatmaps" / method).iterdir()) for method in METHODS]
    assert len(heatmaps[0]) == 2 and heatmaps[0] == heatmaps[1] == heatmaps[2]
    assert set(read_table(concept_run, "gallery")["file"]) <= set(scores.query("split == 'test'")["file"])


def test_the_default_number_of_concepts_is_chosen_on_validation_images(directory, concept_run):
    run = run_command(
        directory, "extract-concepts", "--from", concept_run, "concepts.method=nmfx", "concepts.k=[]", *FAST
    )
    candidates = read_table(run, "k_choice")
    accurate = candidates.query("predictions_kept >= 0.9")
    passing = accurate.query("stability >= 0.85")
    expected_count = passing["k"].max() if len(passing) else accurate.at[accurate["stability"].idxmax(), "k"]
    assert candidates.query("chosen")["k"].item() == expected_count == len(read_table(run, "concepts"))
    assert read_table(run, "concepts")["name"].isna().all()  # the names were those of other concepts


def test_a_new_k_or_supervision_runs_no_backbone_and_masks_beat_the_fixed_map(directory, concept_run):
    settings = ["concepts.method=nmfx", "concepts.k=[2,5]", "concepts.supervision=masks", *FAST]
    run = run_command(directory, "extract-concepts", "--from", concept_run, *settings)
    assert read_record(run)["images_extracted"] == 0
    candidates = read_table(run, "k_choice")
    assert candidates["k"].tolist() == [2, 5] and candidates["reconstruction_error"].is_monotonic_decreasing
    assert candidates.query("chosen")["pointing"].item() == candidates["pointing"].max()
    pointing = read_table(run, "metrics").query("metric == 'pointing'").iloc[0]
    assert pointing["low"] > pointing["baseline"] + 0.2 and pointing["verdict"] == 1


def test_new_images_are_projected_on_the_saved_concepts_without_labels(directory, concept_run, tmp_path):
    scores = read_table(concept_run, "scores").query("split == 'test'").head(5)
    for file in scores["file"]:
        shutil.copy(directory / "shapes" / file, tmp_path)
    Image.new("RGB", (300, 100), "grey").save(tmp_path / "wide.png")
    settings = [f"data.path={tmp_path}", "concepts.method=nmfx", "concepts.heatmaps=all"]
    run = run_command(directory, "extract-concepts", "--from", concept_run, *settings)
    np.testing.assert_allclose(read_table(run, "scores").iloc[:5, 2:], scores.iloc[:, 2:], rtol=0.05, atol=0.02)
    assert read_table(run, "concepts")["name"][1] == "second"
    width, height = Image.open(next(run.glob("heatmaps/nmfx/*wide.png"))).size
    assert width == 300 and 100 < height < 200  # the full image, above its legend


def test_shuffled_labels_give_no_dominant_concept_and_no_effect(directory):
    manifest = pd.read_csv(directory / "shapes" / "labels.csv")
    manifest["class"] = np.random.default_rng(0).permutation(manifest["class"])
    manifest.to_csv(path := directory / "shapes" / "shuffled.csv", index=False)
    settings = ["concepts.supervision=labels", "concepts.rho=100", *write_factory(directory)]
    run = run_command(directory, "extract-concepts", f"data.path={path}", *settings)
    assert read_table(run, "metrics").query("metric == 'dominant_balanced_accuracy'")["verdict"].item() == 0
    assert not read_table(run, "concepts")["effect_significant"].any()


def test_groups_supervise_and_are_shown_beside_the_unsupervised_fit(directory, user_settings):
    groups = "concepts.groups={round: [disc], pointed: [square, triangle]}"
    run = run_command(directory, "extract-concepts", *user_settings, groups)
    assert set(read_table(run, "concept_classes")["class"]) == {"round", "pointed"}
    assert {"dominant_balanced_accuracy", "dominant_balanced_accuracy_unsupervised"} <= set(read_record(run)["results"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["concepts.groups={a: [disk]}"], "Did you mean 'disc'"),
        (["concepts.layer=x"], "no feature map 'x'"),
        (["concepts.supervision=masks"], "data.masks"),
        (["concepts.k=3", "concepts.names={4: marker}"], "numbered 1 to 3"),
        (["concepts.k=3", "concepts.names={1: a, 2: a}"], "the same name"),
    ],
)
def test_wrong_settings_are_refused(directory, user_settings, settings, message):
    assert message in run_refused("extract-concepts", *user_settings, *settings, f"out={directory}")


def test_a_table_is_refused(directory):
    assert "the data is a table" in run_refused("extract-concepts", "data.name=yeast", f"out={directory}")


def test_saved_concepts_take_no_evidence_from_their_training_images(directory, user_settings):
    first = run_command(directory, "extract-concepts", *user_settings, "concepts.k=3")
    second = run_command(directory, "extract-concepts", "--from", first, *user_settings)
    is_training = read_table(first, "scores")["split"] == "train"
    assert (read_table(second, "scores")["split"] == "train").equals(is_training)
    assert read_table(second, "metrics")["rows"].max() == (~is_training).sum() == 60


def test_a_single_logit_counts_as_two_classes(directory):
    data = [f"data.path={directory}/shapes/labels.csv", "data.classes=[disc,square]"]
    run = run_command(
        directory, "extract-concepts", *data, "concepts.k=2", *write_factory(directory, "nn.Linear(24, 1)")
    )
    assert set(read_table(run, "importance")["class"]) == {"not square", "square"}


def test_shards_fill_the_cache_and_only_changes_are_extracted_again(directory, tmp_path):
    settings = [f"data.path={plant_shapes(tmp_path, 12, seed=5)}", "concepts.k=3", *write_factory(directory)]

    def count_extracted(*overrides):
        return read_record(run_command(directory, "cache-features", *settings, *overrides))["results"]["extracted"]

    assert [count_extracted("cache.shards=2", f"cache.shard={shard}") for shard in (0, 1)] == [6, 6]
    assert read_record(run_command(directory, "extract-concepts", *settings))["images_extracted"] == 0
    Image.new("RGB", (64, 64)).save(tmp_path / "images" / "0003.png")
    assert [count_extracted(), count_extracted("model.crop=0.9")] == [1, 12]
    assert "cache.max_gb" in run_refused(
        "cache-features", *settings, "model.size=40", "cache.max_gb=1e-6", f"out={directory}"
    )


@pytest.mark.gpu
def test_cuda_agrees_with_the_cpu(directory, user_settings):
    settings = [*user_settings, "cache.precision=float32", "concepts.k=3", "concepts.pixel_images=4"]
    runs = [run_command(directory, "extract-concepts", *settings, f"device={name}") for name in ("cpu", "cuda")]
    np.testing.assert_allclose(*(read_table(run, "scores").iloc[:, 2:] for run in runs), rtol=0.02, atol=0.02)
