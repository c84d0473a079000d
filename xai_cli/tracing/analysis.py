"""Properties of a graph that follow from its structure. None of them reads tensor data, so none waits for a GPU."""

from collections import defaultdict
from enum import Enum, auto
from functools import cached_property

from xai_cli.tracing import operators
from xai_cli.tracing.graph import Graph, Node, Value
from xai_cli.tracing.operators import is_weighted
from xai_cli.tracing.row_axes import RowAxis, infer_row_axes

_REARRANGEMENTS = operators.COPIES | operators.RESHAPES | operators.PERMUTATIONS | operators.SLICES
_STATISTICS = {*operators.STATISTIC_DEGREES, "sqrt", "rsqrt", "reciprocal"}
_RECTIFIERS = {"relu", "relu6"}
_SIGN_PRESERVING = _REARRANGEMENTS | operators.MAX_POOLS | (operators.AVERAGES - {"interpolate"})
_ELEMENTWISE = operators.COPIES | operators.UNARY_FUNCTIONS | operators.ARITHMETIC
_MAX_ACTIVATION_DEPTH = 16


class Multiplier(Enum):
    """A kind of value that weights another value in a product, and carries no signal of its own."""

    GATE = auto()
    ATTENTION = auto()
    STATISTIC = auto()


class GraphAnalysis:
    """Structural properties of `graph`, each computed on first use."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    @cached_property
    def row_axes(self) -> dict[Value, RowAxis] | None:
        """The batch axis of each value, or None if a value has none. A batch of one row needs no axes."""
        return {} if self.graph.row_count == 1 else infer_row_axes(self.graph)

    @cached_property
    def consumers(self) -> dict[Value, list[Node]]:
        """The nodes that read each value and that the model's output depends on."""
        consumers = defaultdict(list)
        for node in self.graph.find_upstream_nodes(self.graph.output):
            for value in node.inputs:
                consumers[value].append(node)
        return consumers

    @cached_property
    def relative_depths(self) -> dict[Node, float]:
        """The position of each weighted layer in execution order, from 0 for the first to 1 for the last."""
        layers = list(filter(is_weighted, self.graph.nodes.values()))
        return {node: index / max(1, len(layers) - 1) for index, node in enumerate(layers)}

    @cached_property
    def multipliers(self) -> dict[Value, Multiplier]:
        """Gates, attention weights and the divisors of normalizations, with whatever is computed from them alone."""
        kinds: dict[Value, Multiplier] = {}
        for output, node in self.graph.nodes.items():
            if kind := _classify_multiplier(node, [kinds.get(value) for value in node.inputs]):
                kinds[output] = kind
        return kinds

    @cached_property
    def nonnegative_values(self) -> set[Value]:
        """The outputs of ReLUs, also after pooling, reshaping and concatenation."""
        values: set[Value] = set()
        for output, node in self.graph.nodes.items():
            is_joined = node.name in operators.JOINS and len(node.get_argument(0, "tensors")) == len(node.inputs)
            preserves_sign = (is_joined or node.name in _SIGN_PRESERVING) and values.issuperset(node.inputs)
            if node.name in _RECTIFIERS or preserves_sign:
                values.add(output)
        return values

    def is_rectified(self, value: Value) -> bool:
        """Return whether only ReLUs read `value`, and their zeros reach nothing but weighted layers and sums."""
        consumers = self.consumers[value]
        return bool(consumers) and all(n.name in _RECTIFIERS and self._has_inert_zeros(n.output) for n in consumers)

    def _has_inert_zeros(self, value: Value) -> bool:
        for node in self.consumers[value]:
            is_linear = is_weighted(node) or node.name in operators.AVERAGES or node.name in operators.SUM_SIGNS
            moves_data = node.name in _SIGN_PRESERVING or node.name in operators.JOINS
            if not is_linear and not (moves_data and self._has_inert_zeros(node.output)):
                return False
        return True

    @cached_property
    def _elementwise_sources(self) -> dict[Value, Value]:
        sources: dict[Value, Value] = {}
        for output, node in self.graph.nodes.items():
            if node.name in _ELEMENTWISE and (source := _find_common_source(node.inputs, sources)):
                sources[output] = source
        return sources

    def find_activation_input(self, node: Node) -> Value | None:
        """Return `x` if all inputs of `node` are elementwise functions of it, as in `x * tanh(softplus(x))`."""
        return _find_common_source(node.inputs, self._elementwise_sources)

    @cached_property
    def attention_nodes(self) -> list[Node]:
        """Fused attention calls, and the matrix products of two values that unfused attention consists of."""
        return [
            node
            for node in self.graph.nodes.values()
            if node.name == operators.ATTENTION or (node.name in operators.CONTRACTIONS and len(node.inputs) > 1)
        ]

    @cached_property
    def attention_projections(self) -> set[Node]:
        """The weighted layers that compute queries, keys and values, or that read the result of attention."""
        projections = set()
        visited = set(self.attention_nodes)
        pending = [(node, is_upstream) for node in self.attention_nodes for is_upstream in (True, False)]
        while pending:
            node, is_upstream = pending.pop()
            if is_upstream:
                neighbours = [self.graph.nodes[value] for value in node.inputs if value in self.graph.nodes]
            else:  # a second input would be the residual stream
                neighbours = [consumer for consumer in self.consumers[node.output] if len(consumer.inputs) == 1]
            for neighbour in set(neighbours) - visited:
                visited.add(neighbour)
                if is_weighted(neighbour):
                    projections.add(neighbour)
                else:
                    pending.append((neighbour, is_upstream))
        return projections

    @cached_property
    def first_layer_input(self) -> Value | None:
        """The input of the first weighted layer."""
        return next((node.inputs[0] for node in self.graph.nodes.values() if is_weighted(node)), None)


def _classify_multiplier(node: Node, input_kinds: list[Multiplier | None]) -> Multiplier | None:
    if node.name in operators.GATES or node.name in operators.COMPARISONS:
        return Multiplier.GATE
    if node.name in operators.SOFTMAXES:
        return Multiplier.ATTENTION
    if node.name in _STATISTICS or _is_reciprocal(node):
        return Multiplier.STATISTIC
    if not input_kinds or not all(input_kinds):
        return None
    # A layer on sigmoid activations computes a signal; one on attention weights mixes the heads.
    return None if is_weighted(node) and input_kinds[0] is not Multiplier.ATTENTION else input_kinds[0]


def _is_reciprocal(node: Node) -> bool:
    if node.name == "pow":
        exponent = node.get_argument(1, "exponent")
        return isinstance(exponent, int | float) and exponent < 1
    return node.name in operators.DIVISIONS and (node.name.startswith("r") or not isinstance(node.args[0], Value))


def _find_common_source(values: list[Value], sources: dict[Value, Value]) -> Value | None:
    """Return the nearest value from which each of `values` is reached by elementwise operators alone."""
    if len(values) == 1:
        return values[0]
    chains = []
    for value in values:
        chain = [value]
        while chain[-1] in sources and len(chain) < _MAX_ACTIVATION_DEPTH:
            chain.append(sources[chain[-1]])
        chains.append(chain)
    return next((value for value in chains[0] if all(value in chain for chain in chains[1:])), None)
