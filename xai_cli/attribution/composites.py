"""Which rule applies to which layer."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property

from torch import nn

from xai_cli.attribution.bounds import propagate_bounds
from xai_cli.attribution.presets import Preset, choose_default_preset, parse_preset
from xai_cli.attribution.rules import (
    DEFAULT_EPSILON,
    DEFAULT_GAMMA,
    AlphaBeta,
    Bounds,
    Epsilon,
    Gamma,
    Rule,
    WeightSplit,
    ZBox,
)
from xai_cli.errors import InputError, suggest_choice
from xai_cli.preset_names import ATTN_LRP, CP_LRP, EPSILON_GAMMA_BOX, PRESET_FAMILIES
from xai_cli.tracing.analysis import GraphAnalysis
from xai_cli.tracing.graph import Node
from xai_cli.tracing.operators import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS

RULE_NAMES = ("epsilon", "alpha-beta", "gamma", "weight-split", "bounded")


@dataclass(frozen=True)
class Composite:
    """The rules of an explanation. Its fields are the arguments of `explain` with the same names.

    Attributes:
        rule: A rule or its name for all layers; a `Preset` or its name, such as "cp-lrp-0.05"; or None for the
            model's default.
        layer_rules: Rules or rule names by module name or glob. A later entry overrides an earlier one.
        alpha: α of "alpha-beta" and "weight-split". If None, it follows from `beta` or from the rule.
        beta: β, likewise.
        gamma: γ of "gamma" (0.25 if None) and of a preset whose name has no number.
        epsilon: The stabilizer of every division.
        bounds: The lowest and highest input of the model, for "bounded".
        attention: "cp-lrp" or "attn-lrp". If None, the preset's choice, and otherwise "cp-lrp".
        root: The name of the submodule that the patterns in `layer_rules` are relative to.

    Example:
        >>> Composite("gamma", {"head": "epsilon"}, gamma=0.1)
    """

    rule: str | Rule | Preset | None = None
    layer_rules: Mapping[str, str | Rule] = field(default_factory=dict)
    alpha: float | None = None
    beta: float | None = None
    gamma: float | None = None
    epsilon: float = DEFAULT_EPSILON
    bounds: Bounds | None = None
    attention: str | None = None
    root: str = ""

    def __post_init__(self) -> None:
        if not (self.epsilon > 0 and (self.gamma or 0) >= 0):
            raise InputError(f"epsilon must be above 0, and gamma at least 0; got {self.epsilon} and {self.gamma}.")
        if self.attention not in (None, CP_LRP, ATTN_LRP):
            raise InputError(f"attention is {self.attention!r}; it must be {CP_LRP!r} or {ATTN_LRP!r}.")
        for rule in (self.uniform_rule, *self.layer_rules.values()):
            if isinstance(rule, str):
                self.create_rule(rule)

    @cached_property
    def uniform_rule(self) -> Rule | None:
        """The rule of all layers, or None under a preset."""
        if self.rule is None or isinstance(self.rule, Preset):
            return None
        is_preset_name = isinstance(self.rule, str) and parse_preset(self.rule)
        return None if is_preset_name else self.create_rule(self.rule, PRESET_FAMILIES)

    def create_rule(self, rule: str | Rule, other_names: tuple[str, ...] = ()) -> Rule:
        """Return the rule with the name `rule` and this composite's parameters. A rule object is returned as it is."""
        match rule:
            case "epsilon":
                return Epsilon(self.epsilon)
            case "gamma":
                return Gamma(DEFAULT_GAMMA if self.gamma is None else self.gamma, self.epsilon)
            case "alpha-beta":
                return AlphaBeta(*self._resolve_alpha_beta(sign=-1, default_beta=AlphaBeta.beta))
            case "weight-split":
                return WeightSplit(*self._resolve_alpha_beta(sign=1, default_beta=WeightSplit.beta))
            case "bounded":
                return ZBox(None, self.epsilon)
            case Rule():
                return rule
        raise InputError(f"There is no rule {rule!r}. {suggest_choice(str(rule), (*RULE_NAMES, *other_names))}")

    def _resolve_alpha_beta(self, sign: int, default_beta: float) -> tuple[float, float]:
        """Return α and β, with a missing one chosen so that α + sign β = 1."""
        beta = self.beta
        if beta is None:
            beta = default_beta if self.alpha is None else sign * (1 - self.alpha)
        return 1 - sign * beta if self.alpha is None else self.alpha, beta

    def resolve_rules(self, analysis: GraphAnalysis) -> RuleAssignment:
        """Return the rules for one traced batch. Raises an `InputError` for a pattern that matches no layer."""
        return RuleAssignment(self, analysis, self._resolve_preset(analysis), self._match_layers(analysis.graph.model))

    def _resolve_preset(self, analysis: GraphAnalysis) -> Preset | None:
        if isinstance(self.rule, Preset):
            return self.rule
        if self.rule is None:
            # A user who sets the rules of single layers gets exactly those values, without post-processing.
            name = EPSILON_GAMMA_BOX if self.layer_rules else choose_default_preset(analysis, self.gamma)
            return parse_preset(name, self.gamma)
        return parse_preset(self.rule, self.gamma) if isinstance(self.rule, str) else None

    def _match_layers(self, model: nn.Module) -> list[_LayerRule]:
        if not self.layer_rules:
            return []
        root = self.root
        modules = {
            name: module
            for name, module in model.get_submodule(root).named_modules()
            if name and next(module.parameters(), None) is not None
        }
        layer_rules = []
        for pattern, rule in self.layer_rules.items():
            names = [name for name in modules if fnmatchcase(name, pattern)]
            if not names:
                raise InputError(f"No layer with weights matches {pattern!r}. {suggest_choice(pattern, modules)}")
            prefixes = tuple(f"{root}.{name}.".removeprefix(".") for name in names)
            parameter_ids = {id(parameter) for name in names for parameter in modules[name].parameters()}
            layer_rules.append(_LayerRule(prefixes, parameter_ids, self.create_rule(rule)))
        return layer_rules


@dataclass(frozen=True)
class _LayerRule:
    path_prefixes: tuple[str, ...]
    parameter_ids: set[int]  # a module's weight may also be used from outside it, as in `nn.MultiheadAttention`
    rule: Rule

    def is_match(self, node: Node) -> bool:
        is_inside = f"{node.module_path}.".startswith(self.path_prefixes)
        return is_inside or id(node.get_argument(1, "weight")) in self.parameter_ids


@dataclass(frozen=True)
class RuleAssignment:
    """A composite applied to one graph."""

    composite: Composite
    analysis: GraphAnalysis
    preset: Preset | None
    layer_rules: list[_LayerRule]

    @property
    def attention(self) -> str:
        """The attention rule: "cp-lrp" or "attn-lrp"."""
        return self.composite.attention or (self.preset.attention if self.preset else CP_LRP)

    @property
    def removes_lattice(self) -> bool:
        """Whether the grid pattern of strides is removed, which applies to images only."""
        return bool(self.preset and self.preset.removes_lattice) and self.analysis.graph.input.tensor.ndim == 4

    @property
    def is_blockwise(self) -> bool:
        """Whether residual blocks add to the map, which applies to images only."""
        return bool(self.preset and self.preset.is_blockwise) and self.analysis.graph.input.tensor.ndim == 4

    @property
    def splits_sums_by_sign(self) -> bool:
        """Whether a residual sum gives relevance only to the terms with the sign of the result."""
        return bool(self.preset and self.preset.splits_sums_by_sign)

    @cached_property
    def is_proportional(self) -> bool:
        """Whether every hidden layer's rule is known to give no relevance to an activation of 0."""
        rules = [self.composite.uniform_rule or Epsilon(), *(layer_rule.rule for layer_rule in self.layer_rules)]
        return all(type(rule) in (Epsilon, Gamma, AlphaBeta, WeightSplit) for rule in rules)

    def find_rule(self, node: Node) -> Rule:
        """Return the rule of the weighted layer `node`."""
        matches = (layer_rule.rule for layer_rule in reversed(self.layer_rules) if layer_rule.is_match(node))
        rule = next(matches, None) or self.composite.uniform_rule or self._create_preset_rule(node)
        bounds = self.composite.bounds
        if isinstance(rule, ZBox) and rule.bounds is None and bounds is not None:
            return replace(rule, bounds=propagate_bounds(self.analysis.graph, node.inputs[0], bounds))
        return rule

    def _create_preset_rule(self, node: Node) -> Rule:
        preset = self.preset
        assert preset is not None
        epsilon = self.composite.epsilon
        if node.name == "conv2d" and node.inputs[0] is self.analysis.first_layer_input:
            gamma = preset.input_gamma
        elif (gamma := self._choose_hidden_gamma(preset, node)) and preset.gamma_decay != 1:
            gamma *= preset.gamma_decay ** (0.5 - self.analysis.relative_depths[node])
        if gamma is None:
            return ZBox(None, epsilon)
        return Gamma(gamma, epsilon) if gamma else Epsilon(epsilon)

    def _choose_hidden_gamma(self, preset: Preset, node: Node) -> float:
        if node.name in CONVOLUTIONS or node.name in TRANSPOSED_CONVOLUTIONS:
            return preset.convolution_gamma
        if preset.projection_gamma == preset.feed_forward_gamma == 0:
            return 0.0
        if node in self.analysis.attention_projections:
            return preset.projection_gamma
        return preset.feed_forward_gamma if node.output.tensor.ndim > 2 else 0.0
