"""The jobs of a sweep or reproduction. A job's entire state is its directory: a config, a log and its attempts."""

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from xai_cli.command_registry import COMMANDS
from xai_cli.config.loader import read_config_file, to_yaml
from xai_cli.config.schema import Config
from xai_cli.errors import InputError
from xai_cli.storage.files import write_file
from xai_cli.storage.run_directory import CHECKPOINT_DIRECTORY, Run
from xai_cli.storage.run_record import JobRecord

JOBS_DIRECTORY = "jobs"
STOP_FILE = ".stop"  # in JOBS_DIRECTORY; every worker interrupts itself when it appears
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PYTHON_CPU_COUNT")
_MAX_MESSAGE_LENGTH = 400

type JobOutcomes = list[tuple[Job, Run | None]]  # None where the job failed


@dataclass(frozen=True, eq=False)
class JobSpec:
    """A job before it has a directory.

    Attributes:
        command: A name in `COMMANDS`.
        config: The job's complete config.
        keys: The values that distinguish it from the other jobs.
        model_source: An earlier job, whose trained model this one loads.
    """

    command: str
    config: Config
    keys: dict[str, str]
    model_source: JobSpec | None = None


@dataclass(frozen=True)
class Job:
    """A saved `JobSpec`. Each attempt to execute it is a run directory inside `directory`."""

    directory: Path
    command: str
    keys: dict[str, str]
    model_source: Job | None = None

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def config_path(self) -> Path:
        return self.directory / "config.yaml"

    @property
    def log_path(self) -> Path:
        return self.directory / "log.txt"

    def _list_attempts(self) -> list[Path]:
        return sorted((file.parent for file in self.directory.glob("*/run.json")), reverse=True)

    def find_complete_run(self) -> Run | None:
        """Return the newest attempt that is complete and undamaged."""
        for path in self._list_attempts():
            with suppress(InputError):
                return Run.open(path)
        return None

    def build_arguments(self) -> list[str]:
        """Return the `xai` arguments of the next attempt."""
        arguments = [self.command, str(self.config_path), f"out={self.directory}"]  # the sweep may have been moved
        if self.model_source and (source := self.model_source.find_complete_run()):
            return [*arguments, "--from", str(source.path)]
        resumable = [path for path in self._list_attempts() if (path / CHECKPOINT_DIRECTORY).is_dir()]
        return [*arguments, "--resume", str(resumable[0])] if resumable else arguments

    def start_worker(self, thread_count: int, visible_gpus: str | None, detached: bool) -> subprocess.Popen[bytes]:
        """Start the process that executes this job.

        Args:
            thread_count: The cores that torch, BLAS, image decoding and drawing use.
            visible_gpus: The value of `CUDA_VISIBLE_DEVICES`, or None to inherit it. It is also inherited if the job's
                `device` has an index, which refers to the caller's GPUs.
            detached: Whether the process gets its own process group, which the terminal's Ctrl-C does not reach.
        """
        environment = os.environ | dict.fromkeys(_THREAD_VARIABLES, str(thread_count))
        if visible_gpus is not None and ":" not in str(read_config_file(self.config_path).get("device")):
            environment["CUDA_VISIBLE_DEVICES"] = visible_gpus
        source = [str(self.model_source.directory)] if self.model_source else []
        # -P keeps the working directory off sys.path, so that a user's random.py shadows nothing.
        command = [sys.executable, "-P", "-m", "xai_cli.worker", self.command, str(self.directory), *source]
        with self.log_path.open("ab") as log:
            return subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                start_new_session=detached,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0) if detached else 0,
            )

    def log_message(self, text: str) -> None:
        """Append a line to the job's log."""
        with self.log_path.open("a", encoding="utf-8") as log:
            print(text, file=log)

    def log_exit_status(self, status: int) -> None:
        """Log a negative `status`: a process that a signal killed could not log the cause itself."""
        if status < 0:
            self.log_message(f"Killed by signal {-status}: cancelled, or out of memory or time.")

    def read_error_message(self) -> str:
        """Return the last line of the log."""
        return read_last_line(self.log_path) or "It did not start."


def read_last_line(path: Path) -> str:
    """Return the start of the file's last line, or "" if there is no such file."""
    if not path.is_file():
        return ""
    return path.read_text("utf-8", "replace").strip().rpartition("\n")[2][:_MAX_MESSAGE_LENGTH]


def save_jobs(run: Run, specs: Sequence[JobSpec]) -> None:
    """Write each job's config, and list the jobs in the record of `run`."""
    indices = {spec: index for index, spec in enumerate(specs)}
    for spec, index in indices.items():
        directory = _get_job_directory(run, index)
        write_file(directory / "config.yaml", to_yaml(spec.config.model_copy(update={"out": directory})))
    run.record["jobs"] = [
        JobRecord(
            command=spec.command, keys=spec.keys, model_of=indices[spec.model_source] if spec.model_source else None
        )
        for spec in specs
    ]


def load_jobs(run: Run) -> list[Job]:
    """Return the jobs that `save_jobs` listed in `run`."""
    entries = run.record.get("jobs")
    if entries is None or not all(_is_valid_entry(entry, index) for index, entry in enumerate(entries)):
        raise InputError(f"{run.path / 'run.json'} has no valid list of jobs. Start again without --resume.")
    jobs: list[Job] = []
    for index, entry in enumerate(entries):
        source = None if entry["model_of"] is None else jobs[entry["model_of"]]
        jobs.append(Job(_get_job_directory(run, index), entry["command"], entry["keys"], source))
    return jobs


def _is_valid_entry(entry: JobRecord, index: int) -> bool:
    return entry["command"] in COMMANDS and (entry["model_of"] is None or 0 <= entry["model_of"] < index)


def check_factories(jobs: Sequence[Job], trusted_factories: Sequence[str]) -> None:
    """Raise `InputError` if a job's config names a `model.factory` that is not in `trusted_factories`."""
    for job in jobs:
        factory = read_config_file(job.config_path).get("model.factory")
        if factory and factory not in trusted_factories:
            raise InputError(
                f"{job.config_path} names the model factory {factory!r}, which runs code. "
                f"If you trust it, add model.factory={factory} to this call."
            )


def _get_job_directory(run: Run, index: int) -> Path:
    return run.path / JOBS_DIRECTORY / f"{index:03}"
