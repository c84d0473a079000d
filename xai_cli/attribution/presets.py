"""Named assignments of rules to the kinds of layer, and the default for each kind of architecture."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import lru_cache

from xai_cli.attribution.rules import DEFAULT_GAMMA
from xai_cli.preset_names import (
    CP_LRP,
    EPSILON_GAMMA_BOX,
    GAMMA_BOX,
    GAMMA_DECAY,
    RESIDUAL_GAMMA_BOX,
    parse_preset_name,
)
from xai_cli.tracing.analysis import GraphAnalysis
from xai_cli.tracing.graph import Graph, Node, Value
from xai_cli.tracing.operators import CONCATENATIONS, NORMALIZATIONS, is_residual_sum


class Architecture(Enum):
    """The kinds of model that have different default rules."""

    TABULAR = auto()  # any model whose input is not a batch of images
    CONVOLUTIONAL = auto()  # without residual sums: VGG, DenseNet
    RESIDUAL = auto()
    NORMALIZED = auto()  # layer or group norm without attention: ConvNeXt, Mixer
    TRANSFORMER = auto()  # with a class token: ViT
    POOLED_TRANSFORMER = auto()  # without one: Swin


@dataclass(frozen=True)
class Preset:
    """The γ of each kind of layer, where 0 means the ε rule. The classifier's own dense layers always take ε.

    Attributes:
        input_gamma: For a first convolution on pixels, or None for the zᴮ rule.
        convolution_gamma: For the other convolutions.
        feed_forward_gamma: For dense layers that are applied to each token or position, outside attention.
        projection_gamma: For the dense layers before and after attention.
        attention: "cp-lrp" or "attn-lrp".
        removes_lattice: Whether the grid pattern that strides leave in a map is removed.
        splits_sums_by_sign: Whether a sum of two values gives relevance only to the terms with the sign of the result.
        is_blockwise: Whether half of an image's map comes from the positions of relevance after each residual block.
        gamma_decay: The hidden layers' γ falls geometrically with depth, by this factor from the first to the last. The
            values above are those halfway.
    """

    input_gamma: float | None
    convolution_gamma: float
    feed_forward_gamma: float = 0.0
    projection_gamma: float = 0.0
    attention: str = CP_LRP
    removes_lattice: bool = True
    splits_sums_by_sign: bool = False
    is_blockwise: bool = False
    gamma_decay: float = 1.0


def _list_names(prefix: str, *gammas: float) -> list[str]:
    return [f"{prefix}-{gamma:g}" for gamma in gammas]


# The first of each list is the fixed default. docs/evaluation.md has the measurements.
_CANDIDATES = {
    Architecture.TABULAR: [EPSILON_GAMMA_BOX],
    Architecture.CONVOLUTIONAL: [*_list_names("gamma-box", 0.25, 0.1, 0.5), "decaying-gamma-box-0.25"],
    Architecture.RESIDUAL: _list_names("decaying-residual-gamma-box", 0.25, 0.1, 0.5, 1),
    Architecture.NORMALIZED: [*_list_names("blockwise-decaying-gamma-box", 0.05, 0.02, 0.1), "decaying-gamma-box-0.05"],
    Architecture.TRANSFORMER: [
        *_list_names("blockwise-decaying-cp-lrp", 0.05, 0.02, 0.1),
        "blockwise-decaying-attn-lrp-0.05",
    ],
    Architecture.POOLED_TRANSFORMER: [
        *_list_names("blockwise-decaying-attn-lrp", 0.05, 0.02, 0.1),
        "blockwise-decaying-cp-lrp-0.05",
    ],
}


@lru_cache
def parse_preset(name: str, gamma: float | None = None) -> Preset | None:
    """Return the preset for a name such as "cp-lrp-0.05", or None. `gamma` serves a name without a number."""
    if (parts := parse_preset_name(name)) is None:
        return None
    is_blockwise, is_decaying, family, number = parts
    gamma = float(number) if number else DEFAULT_GAMMA if gamma is None else gamma
    if family == EPSILON_GAMMA_BOX:
        preset = Preset(None, gamma, removes_lattice=False)
    elif family in (GAMMA_BOX, RESIDUAL_GAMMA_BOX):
        preset = Preset(None, gamma, gamma, gamma, splits_sums_by_sign=family == RESIDUAL_GAMMA_BOX)
    else:
        preset = Preset(DEFAULT_GAMMA, DEFAULT_GAMMA, gamma, attention=family)
    return replace(preset, is_blockwise=is_blockwise, gamma_decay=GAMMA_DECAY if is_decaying else 1)


def classify_architecture(analysis: GraphAnalysis) -> Architecture:
    """Return the kind of the traced model, from its input's shape and its operators."""
    graph = analysis.graph
    if graph.input.tensor.ndim != 4:
        return Architecture.TABULAR
    if analysis.attention_nodes:
        has_class_token = any(map(_joins_constant, graph.nodes.values()))
        return Architecture.TRANSFORMER if has_class_token else Architecture.POOLED_TRANSFORMER
    if any(node.name in NORMALIZATIONS or node.name == "rsqrt" for node in graph.nodes.values()):
        return Architecture.NORMALIZED
    return Architecture.RESIDUAL if any(map(is_residual_sum, graph.nodes.values())) else Architecture.CONVOLUTIONAL


def _joins_constant(node: Node) -> bool:
    return node.name in CONCATENATIONS and not all(isinstance(part, Value) for part in node.get_argument(0, "tensors"))


def choose_default_preset(analysis: GraphAnalysis, gamma: float | None = None) -> str:
    """Return the name of the fixed default for the traced model, without its number if `gamma` replaces that."""
    name = _CANDIDATES[classify_architecture(analysis)][0]
    return name if gamma is None else name.rstrip("0123456789.").removesuffix("-")


def list_candidate_composites(graph: Graph) -> list[str]:
    """Return the presets that are worth comparing on a traced model, with the fixed default first.

    Each name is a valid `rule` for `explain` and `Composite`.

    Example:
        >>> list_candidate_composites(trace_model(resnet50, images[:1]))
        ['decaying-residual-gamma-box-0.25', ...]
    """
    return list(_CANDIDATES[classify_architecture(GraphAnalysis(graph))])
