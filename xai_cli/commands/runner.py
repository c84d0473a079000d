"""The steps that every registered command shares: its run directory, dataset, report and terminal summary."""

import math
import shlex
import sys
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path

lazy import torch

from xai_cli.command_registry import COMMANDS
from xai_cli.config.loader import to_yaml
from xai_cli.config.schema import Config
from xai_cli.console import print_message, print_table
from xai_cli.datasets.images.layouts import is_image_data
from xai_cli.storage.run_directory import CHECKPOINT_DIRECTORY, Run, create_run
lazy from xai_cli.backend import use_full_precision
lazy from xai_cli.pipeline.preparation import prepare_dataset
lazy from xai_cli.pipeline.saved_samples import write_sample_table
lazy from xai_cli.pipeline.source_files import iter_source_files
lazy from xai_cli.reporting.findings import collect_findings
lazy from xai_cli.reporting.render import render_report
lazy from xai_cli.tensors import choose_device

_GENERIC_STEMS = ("images", "labels")


def run_command(command: str, config: Config, resume: Path | None = None) -> Run:
    """Execute a command of `COMMANDS` in a new run directory, and return the complete run.

    Args:
        command: The command's name.
        config: Its validated config.
        resume: An unfinished run, whose checkpoints are copied into the new one.
    """
    is_image_data(config)  # raises for a wrong data.path before torch is imported
    # Standard output is reserved for the run's path, whatever a user's model prints.
    with (
        create_run(config.out, command, _derive_run_name(config), to_yaml(config), config.seed) as run,
        redirect_stdout(sys.stderr),
    ):
        if resume:
            run.copy(resume / CHECKPOINT_DIRECTORY, CHECKPOINT_DIRECTORY)
        with run.time_stage("imports"):  # after create_run, so that the status `running` is on disk at once
            module = import_module(COMMANDS[command].module)
        torch.manual_seed(config.seed)  # for users' factories, and for backbones without weights
        # Pinned memory and capability queries use the current GPU, which must be the selected one.
        gpu_index = choose_device(config.device).index
        with torch.no_grad(), use_full_precision(), torch.accelerator.device_index(gpu_index):
            with run.time_stage("reading"):
                setup = prepare_dataset(config, run)
                run.inherit_permissions(iter_source_files(setup))
            run.record["held_out_count"] = int(setup.dataset.split.held_out.sum())
            write_sample_table(run.path, setup.dataset)
            module.execute_command(setup)
        run.add_versions()
        with run.time_stage("report"):
            render_report(run)
    return run


def _derive_run_name(config: Config) -> str:
    path = config.data.path or Path()
    stem = path.name.partition(".")[0]
    return config.name or config.data.name or (path.parent.name if stem in _GENERIC_STEMS else stem)


def print_summary(run: Run, config: Config) -> None:
    """Print the results, findings and notes of a complete run, and the command that can follow it."""
    if results := run.record["results"]:
        print_table(["result", "value"], [(name, f"{value:.4g}") for name, value in results.items()])
    for line in collect_findings(run):
        print_message(line)
    for note in run.record["notes"]:
        print_message(f"Note: {note}", "dim")
    print_message(f"Report: {run.path / 'report.html'}", "bold")
    if arguments := suggest_next_command(run, config):
        print_message(f"Next: {shlex.join(['xai', *arguments])}")


def suggest_next_command(run: Run, config: Config) -> list[str] | None:
    """Return the arguments of the command that follows `run`, or None if the run lacks what that command requires."""
    record = run.record
    command = COMMANDS[record["command"]].next_commands.get(record["kind"])
    if not command or not record["labels"] or (command == "explain-lrp" and "lrp_error" in record):
        return None
    results = record["results"]
    explained_count = results["rows"] - results["unexplained_rows"] if "unexplained_rows" in results else math.inf
    if min(record["held_out_count"], explained_count) < COMMANDS[command].min_held_out_count:
        return None
    arguments = [command, "--from", str(run.path)]
    # `--from` inherits none of these keys.
    if config.model.factory:
        arguments.append(f"model.factory={config.model.factory}")
    if config.out != Config().out.absolute():
        arguments.append(f"out={config.out}")
    if config.device != "auto":
        arguments.append(f"device={config.device}")
    arguments += [f"limits.{name}={value}" for name, value in config.limits.model_dump(exclude_defaults=True).items()]
    return arguments
