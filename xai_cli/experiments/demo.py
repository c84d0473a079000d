"""`xai demo`: the table commands on yeast, and a shortcut found and removed in generated images. It is offline."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from xai_cli.commands.runner import run_command
from xai_cli.config.loader import load_config, to_yaml
from xai_cli.console import print_message
from xai_cli.errors import InputError
from xai_cli.experiments.marker import plant_shortcut
from xai_cli.reporting.findings import collect_findings
from xai_cli.reporting.render import render_report
from xai_cli.reporting.sections.model_score import describe_model_score
from xai_cli.storage.csv_tables import read_table
from xai_cli.storage.files import get_config_directory
from xai_cli.storage.run_directory import Run, create_run

_ALLOWED_KEYS = ("out", "seed", "device")
_FIGURES_PER_STEP = 3
_SUMMARIZED_COMMANDS = ("train-ml", "explain-lrp", "extract-concepts", "remove-concepts")


@dataclass(frozen=True)
class _Demo:
    """Runs each step inside `run`, and adds it to that run's report."""

    run: Run
    overrides: Sequence[str]

    def run_step(self, title: str, command: str, *arguments: str, source: Run | None = None) -> Run:
        print_message(title, "bold")
        config = load_config([*arguments, *self.overrides, f"out={self.run.path}"], source.path if source else None)
        step = run_command(command, config)
        findings = collect_findings(step)
        figures = [path.relative_to(self.run.path).as_posix() for path in sorted(step.path.glob("figures/*.png"))]
        text = " ".join([*findings, f"The full report is {step.path.name}/report.html."])
        self.run.record["sections"].append(
            {"title": title, "text": text, "tables": [], "figures": figures[:_FIGURES_PER_STEP]}
        )
        # Every report opens with its model's score, which is the headline of training alone.
        scores = describe_model_score(step)
        headlines = findings if command == "train-ml" else [finding for finding in findings if finding not in scores]
        if command in _SUMMARIZED_COMMANDS:
            self.run.record["findings"].append(f"{title}. {headlines[0]}")
        print_message("\n".join(headlines[:3]))
        return step


def run_demo(overrides: Sequence[str]) -> Path:
    """Run every step, and return the directory that holds them and their joint report."""
    if others := [item for item in overrides if item.partition("=")[0] not in _ALLOWED_KEYS]:
        raise InputError(f"The demo takes only out, seed and device, not {others[0]!r}. For your data, see `xai -h`.")
    yeast, shortcut = (str(get_config_directory() / name) for name in ("yeast.yaml", "shortcut.yaml"))
    config = load_config([yeast, *overrides])
    with create_run(config.out, "demo", "yeast-and-shortcut", to_yaml(config), config.seed) as run:
        run.inherit_permissions([])  # its data is bundled or generated
        run.record |= {"findings": [], "sections": []}
        demo = _Demo(run, overrides)
        trained = demo.run_step("Yeast genes: train a network", "train-ml", yeast)
        demo.run_step("Yeast genes: explain its predictions", "explain-lrp", source=trained)
        demo.run_step(
            "Yeast genes: test the explanations by perturbation", "perturb-eval", "perturb.repeats=3", source=trained
        )
        demo.run_step("Yeast genes: test their continuity", "continuity-eval", source=trained)
        manifest_path = plant_shortcut(run.path / "synthetic-images", seed=config.seed)
        concepts = demo.run_step(
            "Synthetic images: find a small CNN's shortcut", "extract-concepts", shortcut, f"data.path={manifest_path}"
        )
        demo.run_step("Synthetic images: trace each concept to the pixels", "explain-lrp", source=concepts)
        removal = f"concepts.remove={_find_marker_concept(concepts, manifest_path)}"
        demo.run_step("Synthetic images: remove the shortcut", "remove-concepts", removal, source=concepts)
        run.add_note(
            "The images are synthetic. The true sign is a red spot, and a marker goes with it in the training images "
            "only. The demo removes the concept that follows the marker there; you would choose it by eye."
        )
        render_report(run)
    print_message(f"Open {run.path / 'report.html'}. Each step has a directory beside it.", "bold")
    return run.path


def _find_marker_concept(run: Run, manifest_path: Path) -> int:
    """Return the number of the concept whose mass correlates most with the marker in the training images."""
    table = read_table(run.path / "scores.csv").merge(read_table(manifest_path)).query("split == 'train'")
    return int(table.filter(like="concept_").corrwith(table["marker"] == "present").argmax()) + 1
