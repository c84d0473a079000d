"""Every config key, with its type, default and meaning. docs/config.md and `xai init` are made from this."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from xai_cli.preset_names import PRESET_FAMILIES, parse_preset_name

type Many[Item] = Annotated[list[Item], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]
Count = Annotated[int, Field(ge=1, le=10**9)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
LabelMeaning = Literal["unknown", "absent", "present"]
type MissingCodes = Annotated[
    dict[str, Many[str]], BeforeValidator(lambda codes: codes if isinstance(codes, dict) else {"*": codes})
]
BaselineName = Literal["grad-cam", "integrated-gradients", "smoothgrad", "occlusion"]
RuleName = Literal["epsilon", "alpha-beta", "gamma", "weight-split", "bounded"]
AUTO_RULE = "auto"


def _validate_device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9][0-9]?))?", name):
        raise ValueError("it should be auto, cpu, mps, cuda, or cuda:N for the GPU with index N")
    return name


Device = Annotated[str, AfterValidator(_validate_device)]


def _validate_rule(name: str) -> str:
    rule_names = (AUTO_RULE, *get_args(RuleName))
    if name not in rule_names and not parse_preset_name(name):
        choices = ", ".join((*rule_names, *PRESET_FAMILIES))
        raise ValueError(f"it should be one of {choices}. The last five take prefixes and γ: decaying-cp-lrp-0.05")
    return name


RuleOrPresetName = Annotated[str, AfterValidator(_validate_rule)]


def define_key(default: Any, description: str, **constraints: Any) -> Any:
    """Declare a config key. `description` is one or more whole sentences; `constraints` are those of `Field`."""
    return Field(default, description=description, **constraints)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, populate_by_name=True, defer_build=True)


class DataSection(Section):
    name: str | None = define_key(None, "Names a data set of the catalogue, which `xai data list` shows")
    path: Path | None = define_key(
        None, "Points to a table, a directory of images, or a manifest that lists image files"
    )
    test_path: Path | None = define_key(None, "Points to a fixed test set of the same kind")
    labels: Many[str] = define_key(
        [], "Selects the label columns by name or glob. An ARFF file with XML or `-C` does not need it"
    )
    drop: Many[str] = define_key([], "Leaves out these columns, by name or glob")
    id: str | None = define_key(None, "Names the column that identifies rows in every output")
    group: str | None = define_key(
        None, "Names the patient column, or is `none`. If unset, the column is detected by its name"
    )
    same_patients: bool | None = define_key(
        None,
        "Whether an ID in new data or in `data.test_path` names the same patient as in the training data. "
        "If unset, samples whose content does not settle it get the split `unknown`.",
    )
    nominal: Many[str] = define_key([], "Treats the values of these columns as categories, such as integer codes")
    numeric: Many[str] = define_key([], "Learns from these columns although they look like IDs")
    impute: dict[str, str] = define_key(
        {}, "Gives a value for each column's missing cells, in place of the training mean"
    )
    positive: Many[str] = define_key([], "Lists values that mean a label is present, beside 1, yes and true")
    uncertain: LabelMeaning | None = define_key(None, "This is what a label of −1 means beside 0 or empty cells.")
    blank: LabelMeaning | None = define_key(None, "This is what an empty label means. It is `unknown` if unset.")
    missing: MissingCodes = define_key(
        {}, "These codes mean missing: a list for all inputs and labels, or lists by column name or glob."
    )
    cohorts: Many[str] = define_key([], "Results are broken down by these columns, with age in bands.")
    none_label: str | None = define_key(None, "Adds a label of this name for the rows that have no other")
    sample: Count | None = define_key(None, "Uses a seeded sample of this many rows")
    encoding: str | None = define_key(None, "Names the text encoding, if it is not UTF-8, UTF-16 or Windows-1252")
    separator: str | None = define_key(None, "Sets the field separator. If unset, it is detected")
    decimal: Literal["point", "comma"] | None = define_key(None, "Sets the decimal mark. If unset, it is detected")
    header: bool | None = define_key(
        None, "Says whether a row names the columns. Without one they are `column_1` and so on"
    )
    sheet: str | None = define_key(None, "Selects the sheet of a workbook that has several")
    image_root: Path | None = define_key(None, "A manifest's images are searched in this directory, if not near it.")
    missing_images: Literal["error", "skip"] = define_key(
        "error", "This decides whether a manifest may list images that are not on disk, as in a partial download."
    )
    find_manifests: bool = define_key(
        True, "Uses the label files inside a directory of images, and the split and box lists beside a manifest."
    )
    masks: Path | None = define_key(None, "Points to a directory of masks that have the images' stems")
    classes: Many[str] = define_key([], "Keeps only the images of these classes")
    lists: Literal["all", "TBX11K"] = define_key("all", "Selects which split lists of the TBX11K download are followed")
    display_names: dict[str, str] = define_key(
        {}, "Figures and reports show these names in place of attributes, labels and classes."
    )


class SplitSection(Section):
    kind: Literal["auto", "holdout", "kfold", "loo"] = define_key(
        "auto", "Selects how rows are held out. `auto` uses the data's own split, or else hold-out"
    )
    test_fraction: float = define_key(1 / 3, "Sets the fraction of rows that is held out", gt=0, lt=1)
    folds: int = define_key(5, "Sets the number of folds under `kfold`", ge=2)


class ModelSection(Section):
    name: str | None = define_key(
        None,
        "Is `mlp` or `paper-mlp` for tables. For images it is `small-cnn`, a timm name, `hf-hub:NAME`, "
        "`local-dir:PATH`, `torchvision:NAME`, or a Hugging Face name or directory, and `resnet18.a1_in1k` if unset",
    )
    hidden: Many[Annotated[int, Field(ge=1, le=65_536)]] | None = define_key(
        None, "Sets the MLP's hidden widths. If unset, they are 128 and 32, and fewer on very wide tables", min_length=1
    )
    head: Literal["new", "pretrained"] | None = define_key(
        None,
        "Trains a new head on a named image model, or keeps its own. If unset, a head that fits the labels is kept",
    )
    task: Literal["multi-label", "single-label"] | None = define_key(
        None, "Sets the task. If unset, it follows from the labels"
    )
    factory: str | None = define_key(
        None, "Names the function that builds your own model, as `package.module:function` or `file.py:function`"
    )
    weights: Path | None = define_key(None, "Points to your own weights, as safetensors or a PyTorch state dict")
    labels: Many[str] = define_key([], "Names your own model's outputs, in order")
    categories: dict[str, Many[str]] = define_key(
        {}, "Lists the categories of each nominal column in the order that your own model was trained with"
    )
    inputs: Literal["one-hot", "codes", "numeric-first", "categorical-first"] | None = define_key(
        None,
        "Gives your own table model one matrix, with categories `one-hot` or as `codes`, or two tensors in the stated "
        "order. If unset, it follows from the parameters of `forward`",
    )
    scaling: Literal["robust", "standard", "minmax", "none"] | None = define_key(
        None,
        "Scales a table's columns. If unset: `robust`; `standard` for `paper-mlp`; `none` for your own model",
    )
    size: Annotated[int, Field(ge=8, le=4096)] | None = define_key(
        None, "Sets the side of the input image in pixels. If unset, it is the backbone's"
    )
    crop: Annotated[float, Field(gt=0, le=1)] | Literal["none"] | None = define_key(
        None,
        "Crops a centre square of this fraction of the short side. If unset, it is a named classifier's own crop",
    )
    interpolation: Literal["bilinear", "bicubic", "nearest"] | None = define_key(
        None,
        "Selects how images are resized. If unset, it is a named classifier's own method, or else `bilinear`",
    )
    mean: Many[float] | None = define_key(
        None, "Is subtracted from each channel (on a scale of 0 to 1), or from each table column"
    )
    std: Many[Positive] | None = define_key(
        None, "Divides each channel or column. One value for images means greyscale"
    )


class TrainSection(Section):
    epochs: Count | None = define_key(
        None, "Sets the epochs. If unset: 150, fewer above 2,500 rows; 30 for a new head; 10 when fine-tuning"
    )
    batch_size: Count | None = define_key(
        None, "Sets the rows per step. If unset, it grows with the training rows, and is 16 when fine-tuning"
    )
    lr: Positive | None = define_key(
        None,
        "Sets the peak learning rate. If unset, it is searched for `mlp`, 0.0001 when fine-tuning, or 0.003",
    )
    weight_decay: NonNegative | None = define_key(
        None, "Sets AdamW's weight decay. If unset, it is 0.3, or 0.01 when fine-tuning"
    )
    schedule: Literal["cosine", "constant"] = define_key("cosine", "Selects the learning rate schedule")
    input_dropout: Fraction | None = define_key(
        None, "Sets the dropout on inputs. If unset, it is searched for `mlp`, and is 0.85 for a new head"
    )
    dropout: Fraction | None = define_key(None, "Sets the dropout on the first hidden layer. If unset, it is searched")
    sparsity: NonNegative | None = define_key(
        None, "Weights the penalty that removes useless inputs from the MLP. If unset, it is searched"
    )
    inner_folds: int = define_key(
        4,
        "Divides the training rows into folds that select and calibrate the model. With 0 or 1, neither is done",
        ge=0,
        le=20,
    )
    members: Annotated[int, Field(ge=1, le=64)] | None = define_key(
        None, "Averages at least this many MLPs. If unset, there is one for each inner fold, or 5 for `paper-mlp`"
    )
    thresholds: Literal["zero", "tuned"] = define_key(
        "zero", "`tuned` picks each label's threshold for F1 on inner folds"
    )
    finetune: bool = define_key(False, "Trains all of an image backbone, not only a new head")
    augment: bool = define_key(True, "Applies random shifts, zooms, rotations and contrast while fine-tuning")
    checkpoint_seconds: NonNegative = define_key(
        60, "Sets the time between the checkpoints that `--resume` continues from"
    )


class LrpSection(Section):
    variants: Many[Literal["v1", "v2", "v3", "v4"]] | None = define_key(
        None, "Selects the variants. If unset, tables get all four and images get `v2`", min_length=1
    )
    reference: Literal["data", "zero"] | None = define_key(
        None, "Selects a table's baseline. If unset, it is `data`, or `zero` under `lrp.rule` or `lrp.layers`"
    )
    rule: RuleOrPresetName | None = define_key(
        None,
        "Applies `epsilon`, `alpha-beta`, `gamma`, `weight-split` or `bounded` to all layers, or selects a "
        "[preset](lrp.md#presets) such as `cp-lrp-0.05`. Images default to `auto`, which chooses by measurement",
    )
    layers: dict[str, RuleName] = define_key({}, "Assigns rules to single layers, by name or glob")
    alpha: float | None = define_key(None, "Sets α. If unset, it is 2 under `alpha-beta` and 0.5 under `weight-split`")
    beta: float | None = define_key(
        None, "Sets β. If unset, it is α − 1 under `alpha-beta` and 1 − α under `weight-split`"
    )
    gamma: NonNegative | None = define_key(
        None, "Sets the γ rule's preference for supporting contributions. If unset, it is 0.25 or the preset's value"
    )
    attention: Literal["cp-lrp", "attn-lrp"] | None = define_key(
        None, "Selects the rule for attention. If unset, it is the preset's, and otherwise `cp-lrp`"
    )
    epsilon: Positive = define_key(1e-6, "Sets the stabiliser that is added to denominators")
    threshold: float = define_key(0.0, "Sets ξ: a label is active when its output exceeds it")
    granule: Literal["sum", "mean", "max"] = define_key("sum", "Selects how V4 pools the active labels")
    labels: Many[str] = define_key(
        [],
        "Selects V3's labels by name or glob. If unset, they are all, or the active ones against zero and for images",
    )
    rows: Literal["held-out", "all"] = define_key("held-out", "Selects the rows that the three LRP commands work on")
    plot: Many[str] = define_key(
        [], "Draws these rows, by ID or number. If unset, it is the row with the most active labels"
    )
    concepts: Many[Count] = define_key(
        [], "Propagates these concepts' relevance to the pixels. If unset, it is each label's largest"
    )
    max_images: Count = define_key(
        48, "Limits the three LRP commands to a seeded sample of this many images, across the classes"
    )
    baselines: Many[BaselineName] = define_key([], "Draws these methods' maps of each image beside LRP's")
    grid: int = define_key(8, "Images are ranked by grid × grid patches", ge=2, le=64)

    @model_validator(mode="after")
    def _validate_alpha_beta(self) -> Self:
        if "alpha-beta" in (self.rule, *self.layers.values()):
            beta = self.beta if self.beta is not None else 1 if self.alpha is None else self.alpha - 1
            if beta < 0 or (self.alpha is not None and abs(self.alpha - beta - 1) > 1e-9):
                raise ValueError("alpha-beta needs lrp.alpha − lrp.beta = 1 and beta ≥ 0; weight-split takes any")
        return self


class PerturbSection(Section):
    k: Count | None = define_key(
        None, "Replaces up to this many attributes. If unset, it is 5, or a quarter of an image's patches"
    )
    replacements: Many[Literal["uniform", "marginal", "mean"]] = define_key(
        ["uniform", "marginal", "mean"], "Selects the values that replace an attribute", min_length=1
    )
    repeats: Annotated[int, Field(ge=1, le=10_000)] | None = define_key(
        None, "Sets the draws for each row. If unset, it is 10, or 1 for images"
    )
    steps: Annotated[int, Field(ge=1, le=10_000)] | None = define_key(
        None, "Sets the steps of integrated gradients and SmoothGrad. If unset, it is 50, or 16 for images"
    )
    max_rows: Count = define_key(2000, "A seeded sample of this many rows is tested")
    baselines: Many[BaselineName] = define_key(
        ["grad-cam", "integrated-gradients", "smoothgrad", "occlusion"], "Selects LRP's rivals on the images' scorecard"
    )
    sanity_images: int = define_key(
        8, "Sets how many images the scorecard explains again, under random weights and for another label", ge=0
    )


class ContinuitySection(Section):
    thresholds: Many[float] | None = define_key(
        None, "Lists the values of ξ. If unset, tables get −1 to 0.8 in steps of 0.2, and images none"
    )


class ConceptsSection(Section):
    method: Many[Literal["nmfx", "eclad", "oramas"]] = define_key(
        ["nmfx"], "Selects one method or several", min_length=1
    )
    k: Many[Annotated[int, Field(ge=1, le=256)]] = define_key(
        [],
        "Sets the number of concepts, or lists several to compare. If unset, it is chosen on validation images under "
        "`concepts.supervision=model`, and is otherwise one per class, or 10 for ECLAD",
    )
    layer: str | None = define_key(
        None, "Names the layer that NMFx factorises. If unset, it is the last feature map, or is chosen with `k`"
    )
    layers: Many[str] = define_key([], "Names the layers of ECLAD and Oramas. If unset, they are the last four stages")
    supervision: Literal["model", "none", "labels", "masks"] | None = define_key(
        None,
        "Selects what steers NMFx. If unset, it is `labels` with groups, `model` with a classifier, and else `none`",
    )
    groups: dict[str, Many[str]] = define_key(
        {}, "Replaces the classes with groups of them, as in `{animal: [cat, dog]}`"
    )
    rho: Positive = define_key(1.6, "Weights supervision against reconstruction")
    mu: Positive = define_key(10.0, "Bounds the L1 norm of each class's weights in Oramas's method")
    heatmaps: Annotated[int, Field(ge=0)] | Literal["all"] = define_key(
        24, "Draws an overlay for this many images, or for `all`"
    )
    evidence_images: Count = define_key(100, "Uses this many held-out images for interventions and deletion curves")
    pixel_images: int = define_key(
        16,
        "Sets the images of each pixel edit (times four in removal), and the concepts with a pixel map. 0 skips both",
        ge=0,
    )
    names: dict[Annotated[str, Field(pattern="^[1-9][0-9]*$")], str] = define_key(
        {}, "Names the first method's concepts by number, as in `{3: side marker}`"
    )
    remove: Many[str] = define_key([], "Lists the concepts that `remove-concepts` removes, by number or name")


class FiguresSection(Section):
    formats: Many[Literal["png", "svg", "pdf"]] = define_key(
        ["png"], "Figures are written in these formats, and always as PNG."
    )
    dpi: int = define_key(300, "PNG figures have this many pixels per inch at print size.", ge=72, le=1200)


class CacheSection(Section):
    max_gb: Positive = define_key(
        20.0, "Limits the size of the feature cache. The least recently used entries are evicted first"
    )
    precision: Literal["auto", "float32", "bfloat16"] = define_key(
        "auto", "Sets the precision of feature extraction. `auto` is bfloat16 where that is fast and accurate"
    )
    shards: Count = define_key(1, "`cache-features` divides the images into this many parts")
    shard: int = define_key(0, "Selects the part that this call extracts, counted from 0", ge=0)


class LimitsSection(Section):
    table_mb: Positive = define_key(2000.0, "Limits a table's size once it is decompressed")
    cells: Count = define_key(500_000_000, "Limits rows × columns, as read and once encoded")
    columns: Count = define_key(20_000, "Limits the model's inputs after one-hot encoding")
    megapixels: Positive = define_key(150.0, "Limits the size of one image")
    output_gb: Positive = define_key(20.0, "Limits the size of the tables and pictures that one run is asked to write")
    models: Count = define_key(2000, "Limits the folds in one run, and the jobs in one sweep")


class EngineSection(Section):
    kind: Literal["local", "slurm"] = define_key("local", "Selects where the jobs of a sweep or reproduction run")
    workers: Count | None = define_key(
        None, "Limits concurrent jobs. If unset: the cores divided by `cpus`, one per GPU, or 256 on Slurm"
    )
    cpus: Count = define_key(1, "Sets the threads of each job")
    gpus: int = define_key(0, "Sets the GPUs of each job. With 0, jobs run on the CPU", ge=0)
    partition: str | None = define_key(None, "Names the Slurm partition")
    minutes: Count = define_key(120, "Sets the Slurm time limit of each job")
    memory_gb: Positive | None = define_key(None, "Sets the Slurm memory of each job")


class Config(Section):
    data: DataSection = Field(default_factory=DataSection)
    split: SplitSection = Field(default_factory=SplitSection)
    model: ModelSection = Field(default_factory=ModelSection)
    train: TrainSection = Field(default_factory=TrainSection)
    lrp: LrpSection = Field(default_factory=LrpSection)
    perturb: PerturbSection = Field(default_factory=PerturbSection)
    continuity: ContinuitySection = Field(default_factory=ContinuitySection)
    concepts: ConceptsSection = Field(default_factory=ConceptsSection)
    figures: FiguresSection = Field(default_factory=FiguresSection)
    cache: CacheSection = Field(default_factory=CacheSection)
    limits: LimitsSection = Field(default_factory=LimitsSection)
    engine: EngineSection = Field(default_factory=EngineSection)
    seed: int = define_key(0, "Seeds the split, the training and every sample", ge=0, lt=2**32)
    device: Device = define_key(
        "auto", "Is `cpu`, `mps`, `cuda`, or one GPU as `cuda:1`. `auto` is CUDA if available, else the CPU"
    )
    name: str | None = define_key(
        None, "Names the run in `run.json` and in its directory's name. If unset, it is the data's name"
    )
    out: Path = define_key(Path("runs"), "Names the directory in which run directories are created")
    source: Path | None = define_key(
        None, "Takes the model from an earlier run, or from the `latest`. It is the same as `--from`", alias="from"
    )


def collect_keys() -> dict[str, Any]:
    """Return the pydantic field of each dotted key."""
    keys: dict[str, Any] = {}
    for name, field in Config.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            keys |= {f"{name}.{inner}": inner_field for inner, inner_field in field.annotation.model_fields.items()}
        else:
            keys[field.alias or name] = field
    return keys
