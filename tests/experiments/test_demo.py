import json

import pandas as pd
import pytest

from tests.running import run_refused, run_xai


@pytest.mark.slow
def test_the_demo_finds_a_shortcut_and_removes_it(tmp_path):
    demo = run_xai("demo", f"out={tmp_path}")
    steps = [json.loads(path.read_text()) for path in demo.glob("*/run.json")]
    assert len({step["command"] for step in steps}) == 6 and {step["status"] for step in steps} == {"complete"}
    assert "synthetic" in (demo / "report.html").read_text(encoding="utf-8")
    assert "was removed" in json.loads((demo / "run.json").read_text())["findings"][-1]
    (removed,) = next(step for step in steps if step["command"] == "remove-concepts")["concepts"]["removed"]
    links = pd.read_csv(next(demo.glob("*/concept_cohorts.csv"))).query("value == 'present'").set_index("concept")
    assert links["auroc"][int(removed)] > 0.95
    overall = pd.read_csv(next(demo.glob("*/removal.csv"))).iloc[0]
    assert overall["before"] < 0.85 and overall["after"] > 0.9


def test_the_demo_takes_no_data():
    assert "only out, seed and device" in run_refused("demo", "data.path=mine.csv")
