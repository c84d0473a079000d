import os
from functools import partial

import pytest

from xai_cli.reporting import parallel
from xai_cli.reporting.figure_settings import FigureSettings, get_display_name, use_figure_settings


@pytest.fixture(autouse=True)
def use_three_cores(monkeypatch):
    monkeypatch.setattr(parallel, "count_cpus", lambda: 3)


@pytest.mark.parametrize(("task_count", "process_count"), [(0, 0), (5, 1), (6, 2), (9, 3)])
def test_a_worker_starts_only_for_enough_tasks(task_count, process_count):
    assert len(set(parallel.run_drawing_tasks([os.getpid] * task_count))) == process_count


def test_workers_keep_the_order_and_the_settings():
    with use_figure_settings(FigureSettings(display_names={"8": "last"})):
        names = parallel.run_drawing_tasks([partial(get_display_name, number) for number in range(9)])
    assert names == [*"01234567", "last"]


def test_the_exception_of_a_workers_task_reaches_the_caller(tmp_path):
    with pytest.raises(FileNotFoundError):
        parallel.run_drawing_tasks([*[os.getpid] * 5, (tmp_path / "absent").read_bytes])
