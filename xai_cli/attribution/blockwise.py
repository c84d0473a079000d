"""Maps that take half of their relevance from where it lies after each residual block.

Attention moves relevance between distant tokens, and the errors of its rule add up on the way to the input. The mean
over blocks is more faithful than the input's map alone, as in FullGrad+ (Mehri et al. 2025).
"""

from collections.abc import Hashable, Mapping
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from xai_cli.attribution.backward import InputSignals, backpropagate_signals
from xai_cli.attribution.propagation import Propagation
from xai_cli.tracing.graph import Graph, Node, Value
from xai_cli.tracing.layout import FeatureLayout, trace_layouts
from xai_cli.tracing.operators import is_residual_sum

# Both are ratios to the norm of the median cell of the image.
_REGISTER_NORM_RATIO = 5
_MAX_BACKGROUND_RATIO = 2
# Tracing layouts waits for the device at each layer, so it is done once for each model and graph structure.
_layout_cache: WeakKeyDictionary[nn.Module, dict[Hashable, list[FeatureLayout | None]]] = WeakKeyDictionary()


def propagate_blockwise(start: Mapping[Value, Tensor], propagation: Propagation) -> Tensor:
    """Return the input's relevance (explanations, rows, channels, height, width) for the signals in `start`.

    Each of B blocks sends a part of its cells' relevance directly to their pixels, and passes on the rest, so the total
    is conserved. In a chain of blocks, each then has the weight 1 / 2B in the map. A class token passes on all, and a
    register absorbs all.
    """
    layouts = _find_block_layouts(propagation.graph)
    fractions = {value: 1 / count for count, value in enumerate(layouts, len(layouts) + 1)}
    registers = _find_registers(layouts) if propagation.analysis.attention_nodes else {}
    cell_maps: dict[FeatureLayout, Tensor] = {}

    def propagate_node(node: Node, relevance: Tensor) -> InputSignals:
        if layout := layouts.get(node.output):
            shape = relevance.shape
            rows = relevance.flatten(0, 1)
            if node.output in registers:
                absorbed = layout.to_grid(rows) * registers[node.output].repeat(len(relevance), 1, 1)[..., None]
                absorbed = layout.from_grid(absorbed, rows.shape)
                propagation.record_terms(node.output, absorbed=absorbed.reshape(shape))
                rows = rows - absorbed
            diverted = layout.to_grid(rows) * fractions[node.output]
            cell_maps[layout] = cell_maps.get(layout, 0) + diverted.sum(-1)
            relevance = (rows - layout.from_grid(diverted, rows.shape)).reshape(shape)
        return propagation.propagate_node(node, relevance)

    relevance = backpropagate_signals(propagation.graph, start, propagate_node, propagation.stop)
    for layout, maps in cell_maps.items():
        pixels = layout.distribute_maps(maps[:, None] / relevance.shape[2], relevance.shape[3:])
        relevance = relevance + pixels.unflatten(0, relevance.shape[:2])
    return relevance


def _find_registers(layouts: Mapping[Value, FeatureLayout]) -> dict[Value, Tensor]:
    """Return a mask (rows, height, width) of the registers after each block of a transformer.

    It gives a few background tokens a huge norm (Darcet et al. 2024). They act as biases, and their relevance would
    show as spots that look like findings. A cell that stands out from a stage's first block on is content, such as a
    marker.
    """
    thresholds: dict[FeatureLayout, Tensor] = {}
    registers = {}
    for value, layout in layouts.items():
        norms = layout.to_grid(value.tensor).norm(dim=-1)
        ratios = norms / norms.flatten(1).median(1).values[:, None, None]
        if layout not in thresholds:
            thresholds[layout] = torch.where(ratios > _MAX_BACKGROUND_RATIO, torch.inf, _REGISTER_NORM_RATIO)
        registers[value] = ratios > thresholds[layout]
    return registers


def _find_block_layouts(graph: Graph) -> dict[Value, FeatureLayout]:
    """Return the layout of each residual sum that is a feature map, in execution order."""
    sums = [value for value, node in graph.nodes.items() if is_residual_sum(node)]
    structure = (len(graph.nodes), *(value.tensor.shape[1:] for value in (graph.input, *sums)))
    cached = _layout_cache.setdefault(graph.model, {})
    if structure not in cached:
        cached[structure] = list(map(trace_layouts(graph, sums).get, sums))
    return {value: layout for value, layout in zip(sums, cached[structure], strict=True) if layout}
