"""What a GPU must keep: float32's precision, the CPU's tables, and the same bytes from the same seed."""

import numpy as np
import pandas as pd
import pytest
import torch
from torchvision import models

from tests.attribution.networks import build_mlp, build_seeded, sample_normal
from tests.running import run_xai
from xai_cli import continuity, explain
from xai_cli.datasets.images.synthetic import plant_shapes

pytestmark = pytest.mark.gpu
LRP_COMMANDS = ("explain-lrp", "perturb-eval", "continuity-eval")


@pytest.mark.parametrize("rule", [None, "alpha-beta"])
def test_convolutions_keep_the_precision_of_float32(rule):
    model, x = build_seeded(models.resnet18).cuda(), sample_normal(4, 3, 96, 96)
    expected = explain(model, x, task="single-label", rule=rule).relevance.flatten(1)
    found = explain(model.float(), x, task="single-label", rule=rule).relevance.flatten(1)
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).median() < 1e-3


def test_tf32_setting_of_the_caller_changes_nothing():
    model, x = build_mlp((64, 128, 32, 8)).float().cuda(), sample_normal(3000, 64).float().cuda()
    expected = explain(model, x).relevance
    qe = continuity(x, expected).qe
    torch.set_float32_matmul_precision("high")
    try:
        assert explain(model, x).relevance.equal(expected) and continuity(x, expected).qe == qe
    finally:
        torch.set_float32_matmul_precision("highest")


def read_tables(run):
    return {file.relative_to(run): file.read_bytes() for file in run.rglob("*.csv")}


@pytest.mark.slow
def test_the_table_commands_repeat_themselves_and_match_the_cpu(tmp_path):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.normal(size=(300, 6))).add_prefix("x")
    frame["ward"] = generator.choice(list("abcde"), len(frame))
    frame.assign(p=frame["x0"] > 0, q=frame["x1"] > frame["x2"]).to_csv(tmp_path / "t.csv", index=False)
    settings = (f"data.path={tmp_path}/t.csv", "data.labels=[p,q]", "train.epochs=10", f"out={tmp_path}")
    for command in ("train-ml", *LRP_COMMANDS):
        cpu, cuda, again = (
            run_xai(command, *settings, f"device={name}", report=False) for name in ("cpu", "cuda", "cuda")
        )
        assert read_tables(cuda) == read_tables(again)
        for name in read_tables(cpu):
            pd.testing.assert_frame_equal(pd.read_csv(cuda / name), pd.read_csv(cpu / name), rtol=0.01, atol=0.005)


@pytest.mark.slow
def test_the_image_commands_repeat_themselves(tmp_path, monkeypatch):
    data = (f"data.path={plant_shapes(tmp_path / 'shapes', 60)}", "model.name=small-cnn")
    settings = ("train.epochs=2", "lrp.max_images=4", f"out={tmp_path}")
    found = []
    for attempt in range(2):
        monkeypatch.setenv("XAI_CACHE_DIR", str(tmp_path / f"cache{attempt}"))
        run = run_xai("extract-concepts", *data, *settings, "concepts.method=[nmfx,eclad,oramas]", "device=cuda")
        removal = ("remove-concepts", "concepts.remove=1", "concepts.method=nmfx")
        commands = [removal, ("predict",), *((name,) for name in LRP_COMMANDS)]
        rest = [run_xai(*command, "--from", run, f"out={tmp_path}", report=False) for command in commands]
        found.append([read_tables(own) for own in (run, *rest)])
    assert all(found[0]) and found[0] == found[1]
