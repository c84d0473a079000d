"""Every command and public function at several sizes, to show that the cost grows no faster than the job."""

import numpy as np
import pandas as pd
import torch
from PIL import Image

from benchmarks.command_cases import run_command
from benchmarks.inputs import MEDIAMILL_ROWS, XAI, create_directory, generate_mediamill_table, generate_xray_set
from benchmarks.lrp_cases import build_model_and_table
from benchmarks.timing import DEVICE, read_clock, run_process
from tests.attribution.networks import build_mlp, sample_normal
from xai_cli import continuity, explain, factorize, find_concepts, perturb, plots
from xai_cli.models.backbones import create_backbone

LRP_COMMANDS = ("explain-lrp", "perturb-eval", "continuity-eval")
TABLE_SHAPES = ((500, 20, 6), (5000, 20, 6), (500, 200, 6), (500, 20, 60))
IMAGE_SHAPES = ((40, 256), (400, 256), (40, 2560))
# The LRP commands sample a fixed number of images, so a small sample shows the growth of all else.
IMAGE_SAMPLE = ("lrp.max_images=4", "perturb.sanity_images=1")


def measure_commands(commands, *training_arguments):
    """Return the cost of `train-ml`, and of each of `commands` with `--from` the run before it."""
    cache_directory = create_directory("cache")
    results = {"train-ml": run_command("train-ml", *training_arguments, cache_directory=cache_directory)}
    for command, *settings in map(str.split, commands):
        source = [*results.values()][-1].run_directory
        results[command] = run_command(command, "--from", source, *settings, cache_directory=cache_directory)
    return {name: format_cost(result.cost) for name, result in results.items()}


def write_linear_table(row_count, column_count, label_count):
    """Return the settings of a synthetic table whose labels are noisy linear functions."""
    generator = np.random.default_rng(0)
    inputs = generator.normal(size=(row_count, column_count))
    weights = generator.normal(size=(column_count, label_count)) / column_count**0.5
    scores = inputs @ weights + 0.2 * generator.normal(size=(row_count, label_count))
    path = create_directory("table") / "table.csv"
    labels = pd.DataFrame(scores > 1.2, dtype=int).add_prefix("label")
    pd.DataFrame(inputs).add_prefix("x").join(labels).to_csv(path, index=False)
    return f"data.path={path}", "data.labels=label*"


def measure_table_scaling():
    """Default settings, with ten times the rows, the columns and the labels in turn."""
    for shape in TABLE_SHAPES:
        settings = write_linear_table(*shape)
        costs = measure_commands([*LRP_COMMANDS, f"predict {settings[0]}"], *settings)
        yield {"Rows × columns × labels": format_shape(shape)} | costs


def measure_run_commands():
    """The commands that read data or runs. Five epochs of training keep the sweep's own cost visible."""
    for shape in TABLE_SHAPES:
        data = write_linear_table(*shape)
        output_directory = create_directory("sweep")
        settings = [*data, "train.epochs=5", f"out={output_directory}"]
        costs = {"sweep": run_process([XAI, "sweep", "explain-lrp", *settings, "seed=0,1"])}
        runs = [record.parent for record in output_directory.glob("*/jobs/**/run.json")]
        costs["compare"] = run_process([XAI, "compare", *runs[:2], f"out={output_directory}"])
        costs["report"] = run_process([XAI, "report", runs[0]])
        costs["data info"] = run_process([XAI, "data", "info", *data])
        yield {"Rows × columns × labels": format_shape(shape)} | {name: format_cost(costs[name]) for name in costs}


def format_shape(shape):
    return " × ".join(f"{size:,}" for size in shape)


def format_cost(cost):
    seconds, megabytes = cost
    return f"{seconds:.1f}, {megabytes / 1000:.1f}"


def measure_large_tables():
    """Five epochs of training, on many labels and at mediamill's size."""
    tables = {f"600 × 30 × {count:,}": write_linear_table(600, 30, count) for count in (200, 2000)}
    tables[f"{MEDIAMILL_ROWS:,} × 120 × 101"] = [f"data.path={generate_mediamill_table(MEDIAMILL_ROWS)}"]
    for name, settings in tables.items():
        yield {"Rows × columns × labels": name} | measure_commands(["explain-lrp"], *settings, "train.epochs=5")


def measure_image_scaling():
    """Ten times the images, and ten times their side. `train-ml` fills the feature cache."""
    commands = ["extract-concepts", "remove-concepts concepts.remove=1", *LRP_COMMANDS]
    for image_count, side in IMAGE_SHAPES:
        directory = create_directory("images")
        for path in generate_xray_set(image_count).glob("*/*"):
            (directory / path.parent.name).mkdir(exist_ok=True)
            Image.open(path).resize((side, side)).save(directory / path.parent.name / path.name, quality=90)
        costs = measure_commands(commands, f"data.path={directory}", *IMAGE_SAMPLE)
        yield {"Images × side": f"{image_count} × {side:,}"} | costs


def measure_seconds(function, *arguments, **options):
    start = read_clock()
    function(*arguments, **options)
    return f"{read_clock() - start:.3g} s"


def measure_function_scaling():
    """Use random inputs of mediamill's width, and 64 × 64 images under the small CNN."""
    backbone = create_backbone("small-cnn", 64, 3, False).to(DEVICE)
    for row_count, image_count in ((MEDIAMILL_ROWS // 10, 50), (MEDIAMILL_ROWS, 500)):
        model, inputs = build_model_and_table(row_count)
        relevance = explain(model, inputs).relevance
        yield {
            "Rows; images": f"{row_count:,}; {image_count:,}",
            "explain": measure_seconds(explain, model, inputs),
            "perturb": measure_seconds(perturb, model, inputs, relevance, ks=[5], replacements=["mean"], repeats=1),
            "continuity": measure_seconds(continuity, inputs, relevance),
            "factorize": measure_seconds(factorize, inputs.abs(), 5),
            "find_concepts": measure_seconds(find_concepts, backbone, torch.rand(image_count, 3, 64, 64), 5),
        }


def save_plot(plot, *arguments):
    plots.save_figure(plot(*arguments), create_directory("figure") / "figure.png")


def measure_plot_scaling():
    """Draw and save the figures of an explanation, with ten times the rows, the columns and the labels in turn."""
    for row_count, column_count, label_count in ((2000, 50, 6), (20_000, 50, 6), (2000, 500, 6), (2000, 50, 60)):
        frame = pd.DataFrame(sample_normal(row_count, column_count).numpy()).add_prefix("x")
        explanation = explain(build_mlp((column_count, 32, label_count)), frame, variant="v3", reference=frame[:16])
        arguments_by_plot = {
            plots.plot_summary: (explanation, 0),
            plots.plot_dependence: (explanation, "x0", 0),
            plots.plot_waterfall: (explanation, 0, 0),
            plots.plot_ranked_grid: (explanation, 0, 0),
            plots.plot_rank_stability: ([explanation] * 3, 0),
        }
        save_plot(plots.plot_ranking, explanation, 0)  # loads the fonts
        seconds = {plot.__name__: measure_seconds(save_plot, plot, *rest) for plot, rest in arguments_by_plot.items()}
        yield {"Rows × columns × labels": format_shape((row_count, column_count, label_count))} | seconds


CASES = [
    *(measure_table_scaling, measure_run_commands, measure_large_tables),
    *(measure_image_scaling, measure_function_scaling, measure_plot_scaling),
]
