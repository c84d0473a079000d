"""LRP rules: how one weighted layer distributes the relevance of its outputs over its inputs.

With activations a_i and weights w_ij, a contribution is z_ij = a_i w_ij, and z_j is their sum plus the bias.
Relevance is shaped (explanations, *activation shape).
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from xai_cli.attribution.layers import AffineLayer
from xai_cli.errors import InputError

type Bounds = tuple[Tensor | float, Tensor | float]

DEFAULT_EPSILON = 1e-6
DEFAULT_GAMMA = 0.25
# A sum of contributions below this fraction of their magnitudes is rounding error.
_ROUNDING_FRACTION = {torch.float64: 1e-13}
_DEFAULT_ROUNDING_FRACTION = 1e-6
_MIN_REUSED_ELEMENTS = 2**14


class RuleOutput(NamedTuple):
    """The result of a rule. `absorbed` and `lost` are shaped like the relevance of the layer's outputs.

    Any axis of theirs but the first and the batch axis may be summed to length 1, and the last one may be summed
    away. None stands for 0.

    Attributes:
        relevance: The relevance of the layer's inputs.
        absorbed: The relevance of the bias.
        lost: The relevance that the rule does not pass on, such as the stabilizer's.
    """

    relevance: Tensor
    absorbed: Tensor | None = None
    lost: Tensor | None = None


@runtime_checkable
class Rule(Protocol):
    """An object that `explain` accepts as `rule` and in `layer_rules`."""

    def propagate_relevance(self, layer: AffineLayer, relevance: Tensor) -> RuleOutput:
        """Distribute `relevance` (explanations, *layer.outputs.shape) over the inputs of `layer`."""


@lru_cache(maxsize=32)
def _get_scalar(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=dtype, device=device)


def _copy_sign(magnitude: float, signs: Tensor) -> Tensor:
    return torch.copysign(_get_scalar(magnitude, signs.dtype, signs.device), signs)


def divide_stabilized(relevance: Tensor, outputs: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Return R / (z + ε sign z), where sign 0 = +1, and the relevance that the stabilizer takes from each unit."""
    stabilizer = _copy_sign(epsilon, outputs)
    denominator = outputs + stabilizer
    if relevance.numel() == outputs.numel() >= _MIN_REUSED_ELEMENTS:  # new buffers of this size cause page faults
        ratio = denominator.view(relevance.shape)
        torch.div(relevance, ratio, out=ratio)
        return ratio, stabilizer.view(relevance.shape).mul_(ratio)
    ratio = relevance / denominator
    return ratio, ratio * stabilizer


def compute_bias_relevance(ratio: Tensor, bias: Tensor | None) -> Tensor | None:
    """Return `ratio * bias`, summed along axes where that is cheaper than the full product."""
    if bias is None:
        return None
    if bias.ndim == 1 and ratio.ndim > 2:
        return ratio @ bias
    broadcast_axes = [axis for axis in range(-1, -bias.ndim, -1) if bias.shape[axis] == 1]
    return (ratio.sum(broadcast_axes, keepdim=True) if broadcast_axes else ratio) * bias


def _propagate_proportionally(
    layer: AffineLayer, weight: Tensor, bias: Tensor | None, outputs: Tensor, relevance: Tensor, epsilon: float
) -> RuleOutput:
    ratio, lost = divide_stabilized(relevance, outputs, epsilon)
    return RuleOutput(layer.transpose(ratio, weight).mul_(layer.inputs), compute_bias_relevance(ratio, bias), lost)


class _Magnitudes:
    """|a|, |W| and |b|. The positive and negative contributions sum to (z ± m) / 2, where m = |a||W| + |b|."""

    def __init__(self, layer: AffineLayer) -> None:
        self.layer = layer
        self.inputs = layer.inputs.abs()
        self.weight = layer.weight.abs()
        self.bias = None if layer.bias is None else layer.bias.abs()

    def compute_outputs(self) -> Tensor:
        return self.layer.compute_outputs(self.inputs, self.weight, self.bias)

    def propagate_ratios(self, signed_ratio: Tensor, magnitude_ratio: Tensor, lost: Tensor) -> RuleOutput:
        """Give each contribution the relevance `signed_ratio` z_ij + `magnitude_ratio` |z_ij|."""
        layer = self.layer
        relevance = layer.transpose(signed_ratio, layer.weight).mul_(layer.inputs)
        relevance.addcmul_(layer.transpose(magnitude_ratio, self.weight), self.inputs)
        absorbed = compute_bias_relevance(signed_ratio, layer.bias)
        absorbed_magnitude = compute_bias_relevance(magnitude_ratio, self.bias)
        if absorbed is not None and absorbed_magnitude is not None:
            absorbed += absorbed_magnitude
        return RuleOutput(relevance, absorbed, lost)


@dataclass(frozen=True)
class Epsilon:
    """R_i = Σ_j z_ij / (z_j + ε sign z_j) R_j: equation 2 of Bello et al., with the bias in the denominator."""

    epsilon: float = DEFAULT_EPSILON

    def propagate_relevance(self, layer: AffineLayer, relevance: Tensor) -> RuleOutput:
        return _propagate_proportionally(layer, layer.weight, layer.bias, layer.outputs, relevance, self.epsilon)


@dataclass(frozen=True)
class Gamma:
    """The ε rule, with the contributions that have the sign of z_j weighted by 1 + `gamma`."""

    gamma: float = DEFAULT_GAMMA
    epsilon: float = DEFAULT_EPSILON

    def propagate_relevance(self, layer: AffineLayer, relevance: Tensor) -> RuleOutput:
        if layer.is_rectified:  # the rule is then ε on W + γW⁺, which saves one product
            weight = torch.add(layer.weight, layer.weight.relu(), alpha=self.gamma)
            bias = None if layer.bias is None else layer.bias + self.gamma * layer.bias.relu()
            outputs = layer.compute_outputs(layer.inputs, weight, bias)
            return _propagate_proportionally(layer, weight, bias, outputs, relevance, self.epsilon)
        # The weighted contribution is (1 + γ/2) z_ij + sign(z_j) γ/2 |z_ij|, here divided by 1 + γ/2.
        scale = 1 + self.gamma / 2
        magnitudes = _Magnitudes(layer)
        signed_factor = _copy_sign(self.gamma / 2 / scale, layer.outputs)
        denominator = magnitudes.compute_outputs().mul_(signed_factor).add_(layer.outputs)
        ratio, lost = divide_stabilized(relevance, denominator, self.epsilon / scale)
        return magnitudes.propagate_ratios(ratio, ratio * signed_factor, lost)


@dataclass(frozen=True)
class AlphaBeta:
    """Give α R_j to the positive contributions and −β R_j to the negative ones, where α − β = 1.

    If a unit has contributions of one sign only, they get all of R_j.
    """

    alpha: float = 2.0
    beta: float = 1.0

    def __post_init__(self) -> None:
        if abs(self.alpha - self.beta - 1) > 1e-9 or self.beta < 0:
            raise InputError(
                f"The alpha-beta rule needs alpha − beta = 1 and beta ≥ 0; got {self.alpha:g} and {self.beta:g}."
            )

    def propagate_relevance(self, layer: AffineLayer, relevance: Tensor) -> RuleOutput:
        magnitudes = _Magnitudes(layer)
        total = magnitudes.compute_outputs()
        positive = total + layer.outputs  # twice the sum of the positive contributions
        negative = total - layer.outputs
        is_empty = torch.eq(total, 0, out=torch.empty_like(total))
        threshold = total.mul_(2 * _ROUNDING_FRACTION.get(total.dtype, _DEFAULT_ROUNDING_FRACTION))
        has_positive = torch.gt(positive, threshold, out=torch.empty_like(total))
        has_negative = torch.gt(negative, threshold, out=threshold)
        has_both = has_positive * has_negative
        tiny = torch.finfo(total.dtype).tiny
        positive_factor = has_positive.add_(has_both, alpha=self.beta).div_(positive.clamp_min_(tiny))
        negative_factor = has_negative.sub_(has_both, alpha=self.alpha).div_(negative.clamp_min_(tiny))
        signed_ratio = relevance * (positive_factor - negative_factor)
        magnitude_ratio = relevance * positive_factor.add_(negative_factor)
        return magnitudes.propagate_ratios(signed_ratio, magnitude_ratio, relevance * is_empty)


@dataclass(frozen=True)
class WeightSplit:
    """Equation 3 of Bello et al. as printed: split by the sign of w_ij, without biases. It scales R by α − β."""

    alpha: float = 0.5
    beta: float = 0.5

    def propagate_relevance(self, layer: AffineLayer, relevance: Tensor) -> RuleOutput:
        signal = relevance.new_zeros(())
        kept_fraction = relevance.new_zeros(())
        for factor, weight in ((self.alpha, layer.weight.clamp(min=0)), (-self.beta, layer.weight.clamp(max=0))):
            part = layer.forward(layer.inputs, weight)
            signal = signal + layer.transpose(relevance * torch.where(part == 0, 0, factor / part), weight)
            kept_fraction = kept_fraction + factor * part.sign().abs()
        return RuleOutput(signal * layer.inputs, None, relevance * (1 - kept_fraction))


@dataclass(frozen=True)
class ZBox:
    """The zᴮ rule for inputs within `bounds`: contributions are a_i w_ij − low w_ij⁺ − high w_ij⁻, without the bias.

    Attributes:
        bounds: The lowest and highest input of the layer, broadcastable to it. By default, each row's extremes.
    """

    bounds: Bounds | None = None
    epsilon: float = DEFAULT_EPSILON

    def propagate_relevance(self, layer: AffineLayer, relevance: Tensor) -> RuleOutput:
        inputs = layer.inputs
        axes = [axis for axis in range(inputs.ndim) if axis != layer.row_axis]
        bounds = self.bounds or (inputs.amin(axes, keepdim=True), inputs.amax(axes, keepdim=True))
        low, high = bounds
        centered = inputs - (low + high) / 2
        radius = torch.zeros_like(inputs) + (high - low) / 2
        weight_magnitude = layer.weight.abs()
        denominator = layer.forward(centered, layer.weight).add_(layer.forward(radius, weight_magnitude))
        ratio, lost = divide_stabilized(relevance, denominator, self.epsilon)
        result = layer.transpose(ratio, layer.weight).mul_(centered)
        return RuleOutput(result.addcmul_(layer.transpose(ratio, weight_magnitude), radius), None, lost)
