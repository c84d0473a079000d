"""Drawing on several cores. Matplotlib holds the interpreter lock, so each needs a process.

`python -m xai_cli.reporting.parallel` is a worker. Unlike one of a `multiprocessing` pool, it does not import the
caller's main module, and it ends by itself if the caller is killed.
"""

import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched

from xai_cli.reporting.figure_settings import get_figure_settings, use_figure_settings
from xai_cli.reporting.plots.figure import use_figure_style
from xai_cli.storage.files import count_cpus

_STARTUP_TASK_COUNT = 2  # a worker's imports take as long as this many tasks
_MIN_TASKS_PER_WORKER = 2
_MAX_PROCESS_COUNT = 8


def run_drawing_tasks[Result](tasks: Sequence[Callable[[], Result]]) -> list[Result]:
    """Return the result of each of `tasks`, which must be picklable, and should each save a few figures."""
    shared_count = len(tasks) - _STARTUP_TASK_COUNT
    process_count = min(count_cpus(), _MAX_PROCESS_COUNT, shared_count // _MIN_TASKS_PER_WORKER)
    if process_count < 2:
        return [task() for task in tasks]
    chunk_size = shared_count // process_count
    local_count = len(tasks) - chunk_size * (process_count - 1)
    chunks = list(batched(tasks[local_count:], chunk_size, strict=True))
    with ThreadPoolExecutor(len(chunks)) as pool:
        outputs = pool.map(_run_worker, [pickle.dumps((get_figure_settings(), chunk)) for chunk in chunks])
        results = [task() for task in tasks[:local_count]]
        for chunk, output in zip(chunks, outputs, strict=True):
            # The tasks of a failed worker run here, so that the caller gets their own exception.
            results += [task() for task in chunk] if output is None else pickle.loads(output)
    return results


def _run_worker(payload: bytes) -> bytes | None:
    # -P keeps the working directory off sys.path, so that a user's random.py shadows nothing.
    process = subprocess.run([sys.executable, "-P", "-m", __name__], input=payload, capture_output=True)
    return None if process.returncode else process.stdout


def main() -> None:
    settings, tasks = pickle.load(sys.stdin.buffer)
    with use_figure_settings(settings), use_figure_style():
        pickle.dump([task() for task in tasks], sys.stdout.buffer)


if __name__ == "__main__":
    main()
