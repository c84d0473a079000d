"""Weighted operators as the rules see them: a linear map, its transpose and a bias."""

import string
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from xai_cli.attribution.backward import sum_to_shape
from xai_cli.backend import apply_linear, compute_convolution_input_gradient
from xai_cli.tracing.graph import Node, Value, get_tensor
from xai_cli.tracing.operators import (
    CONTRACTIONS,
    CONVOLUTIONS,
    TRANSPOSED_CONVOLUTIONS,
    get_contraction_operands,
    is_weighted,
)

_MAX_PIXEL_CHANNELS = 4
_MATMUL_EQUATIONS = {(1, 1): "j,j->", (2, 1): "...ij,j->...i", (1, 2): "j,...jk->...k", (2, 2): "...ij,...jk->...ik"}


@dataclass(slots=True)
class AffineLayer:
    """One recorded call of `outputs = forward(inputs, weight) + bias`.

    Attributes:
        inputs: The activations a.
        outputs: The pre-activations z.
        weight: The weights, with any batch norm folded in.
        bias: Broadcasts against `outputs`, or is None.
        forward: `(activations, weight)` to a tensor shaped like `outputs`, without the bias.
        transpose: `(signal, weight)` from (explanations, *outputs.shape) to (explanations, *inputs.shape).
        unit_axis: The axis that the weights mix, if they mix only one, as in a dense layer or a 1 × 1 convolution.
        row_axis: The batch axis of `inputs`.
        is_rectified: Whether `inputs` is known to be non-negative, and relevance to be 0 wherever `outputs` ≤ 0.
    """

    inputs: Tensor
    outputs: Tensor
    weight: Tensor
    bias: Tensor | None
    forward: Callable[[Tensor, Tensor], Tensor]
    transpose: Callable[[Tensor, Tensor], Tensor]
    unit_axis: int | None = None
    row_axis: int = 0
    is_rectified: bool = False

    def compute_outputs(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Return the layer's outputs for modified inputs and parameters."""
        outputs = self.forward(inputs, weight)
        return outputs if bias is None else outputs.add_(bias)


@dataclass(frozen=True)
class ConvGeometry:
    """A convolution's settings, with one entry for each spatial axis."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int
    extra_padding: list[int]  # "same" padding with an even kernel adds one more element at the end

    @staticmethod
    def read_node(node: Node) -> ConvGeometry:
        """Return the settings of a `conv1d`, `conv2d` or `conv3d` node."""
        kernel_size = get_tensor(node.get_argument(1, "weight")).shape[2:]

        def expand_setting(setting: Any) -> list[int]:
            values = [setting] if isinstance(setting, int) else list(setting)
            return values * (len(kernel_size) // len(values))

        dilation = expand_setting(node.get_argument(5, "dilation", 1))
        padding = node.get_argument(4, "padding", 0)
        extra_padding = expand_setting(0)
        if isinstance(padding, str):
            spans = [step * (size - 1) * (padding == "same") for step, size in zip(dilation, kernel_size, strict=True)]
            padding = [span // 2 for span in spans]
            extra_padding = [span % 2 for span in spans]
        stride = expand_setting(node.get_argument(3, "stride", 1))
        return ConvGeometry(stride, expand_setting(padding), dilation, node.get_argument(6, "groups", 1), extra_padding)

    def transpose_signal(self, signal: Tensor, weight: Tensor, inputs: Tensor) -> Tensor:
        """Map `signal` (explanations, rows, output channels, ...) to (explanations, *inputs.shape)."""
        flat_signal = signal.flatten(0, 1)
        spatial_shape = inputs.shape[2:]
        is_plain = self.groups == 1 and self.dilation == [1, 1] and self.stride[0] == self.stride[1] > 1
        if is_plain and inputs.shape[1] <= _MAX_PIXEL_CHANNELS:
            return self._transpose_by_phase(flat_signal, weight, spatial_shape).unflatten(0, signal.shape[:2])
        if any(self.extra_padding):
            inputs = functional.pad(inputs, [size for extra in reversed(self.extra_padding) for size in (0, extra)])
        if len(inputs) != len(flat_signal):
            inputs = inputs[:1].expand(len(flat_signal), *inputs.shape[1:])
        settings = (self.stride, self.padding, self.dilation)
        result = compute_convolution_input_gradient(flat_signal, inputs, weight, settings, self.groups)
        return _crop_spatial_axes(result, spatial_shape).unflatten(0, signal.shape[:2])

    def _transpose_by_phase(self, signal: Tensor, weight: Tensor, size: torch.Size) -> Tensor:
        """Transpose a strided 2D convolution as one of stride 1, with a channel for each pixel of a stride's cell.

        The usual kernels fill a vector register with input channels, and so leave most of it empty for pixels.
        """
        stride = self.stride[0]
        height, width = weight.shape[2:]
        phases = functional.pixel_unshuffle(functional.pad(weight, (0, -width % stride, 0, -height % stride)), stride)
        padding = [length - 1 for length in phases.shape[2:]]
        pixels = functional.pixel_shuffle(
            functional.conv2d(signal, phases.transpose(0, 1).flip(2, 3), padding=padding), stride
        )
        top, left = self.padding
        return functional.pad(pixels, (-left, size[1] + left - pixels.shape[3], -top, size[0] + top - pixels.shape[2]))


def _crop_spatial_axes(tensor: Tensor, spatial_shape: torch.Size) -> Tensor:
    for axis, length in enumerate(spatial_shape, 2):
        tensor = tensor.narrow(axis, 0, length)
    return tensor


def build_affine_layer(node: Node) -> AffineLayer | None:
    """Return the layer that `node` applies if it multiplies one value by constant weights, otherwise None."""
    if not is_weighted(node):
        return None
    if node.name in CONVOLUTIONS:
        return _build_convolution(node)
    if node.name in TRANSPOSED_CONVOLUTIONS:
        return _build_transposed_convolution(node)
    if node.name in CONTRACTIONS:
        return build_contraction_layer(node, 0 if isinstance(get_contraction_operands(node)[0], Value) else 1)
    weight = node.get_argument(1, "weight")
    bias = node.get_argument(2, "bias")
    if weight.ndim == 1:
        return replace(_build_einsum("...j,j->...", node.inputs[0].tensor, weight, node.output.tensor), bias=bias)
    return _build_dense_layer(node, weight, bias)


def _build_dense_layer(node: Node, weight: Tensor, bias: Tensor | None) -> AffineLayer:
    return AffineLayer(node.inputs[0].tensor, node.output.tensor, weight, bias, apply_linear, _transpose_dense, -1)


def _transpose_dense(signal: Tensor, weight: Tensor) -> Tensor:
    return apply_linear(signal, weight.T)


def _build_convolution(node: Node) -> AffineLayer:
    geometry = ConvGeometry.read_node(node)
    inputs = node.inputs[0].tensor
    outputs = node.output.tensor
    weight = node.get_argument(1, "weight")
    convolve = getattr(functional, node.name)
    settings = (geometry.stride, node.get_argument(4, "padding", 0), geometry.dilation, geometry.groups)
    is_pointwise = weight.shape[2:].numel() == geometry.groups == 1 and inputs.shape[2:] == outputs.shape[2:]
    return AffineLayer(
        inputs,
        outputs,
        weight,
        _get_convolution_bias(node),
        lambda activations, weight: convolve(activations, weight, None, *settings),
        lambda signal, weight: geometry.transpose_signal(signal, weight, inputs),
        1 - inputs.ndim if is_pointwise else None,
    )


def _build_transposed_convolution(node: Node) -> AffineLayer:
    inputs = node.inputs[0].tensor
    stride = node.get_argument(3, "stride", 1)
    padding = node.get_argument(4, "padding", 0)
    groups = node.get_argument(6, "groups", 1)
    dilation = node.get_argument(7, "dilation", 1)
    settings = (stride, padding, node.get_argument(5, "output_padding", 0), groups, dilation)
    upsample = getattr(functional, node.name)
    convolve = getattr(functional, node.name.replace("_transpose", ""))

    def transpose_signal(signal: Tensor, weight: Tensor) -> Tensor:
        result = convolve(signal.flatten(0, 1), weight, None, stride, padding, dilation, groups)
        return _crop_spatial_axes(result, inputs.shape[2:]).unflatten(0, signal.shape[:2])

    return AffineLayer(
        inputs,
        node.output.tensor,
        node.get_argument(1, "weight"),
        _get_convolution_bias(node),
        lambda activations, weight: upsample(activations, weight, None, *settings),
        transpose_signal,
    )


def _get_convolution_bias(node: Node) -> Tensor | None:
    bias = node.get_argument(2, "bias")
    return None if bias is None else reshape_per_channel(bias, node.output.tensor.ndim - 1)


def build_contraction_layer(node: Node, operand_index: int) -> AffineLayer:
    """Return a two-operand matmul or einsum as a layer on one operand, with the other operand as its weight."""
    operands = [get_tensor(operand) for operand in get_contraction_operands(node)]
    inputs = operands[operand_index]
    weight = operands[1 - operand_index]
    if node.name != "einsum" and operand_index == 0 and weight.ndim == 2:
        return _build_dense_layer(node, weight.T, None)
    if node.name == "einsum":
        equation = node.args[0].replace(" ", "")
    else:
        equation = _MATMUL_EQUATIONS[min(operands[0].ndim, 2), min(operands[1].ndim, 2)]
    factors, arrow, result = equation.partition("->")
    if not arrow:
        letters = sorted(letter for letter in factors if letter.isalpha() and factors.count(letter) == 1)
        result = "..." * ("..." in factors) + "".join(letters)
    subscripts = factors.split(",")
    ordered = f"{subscripts[operand_index]},{subscripts[1 - operand_index]}->{result}"
    return _build_einsum(ordered, inputs, weight, node.output.tensor)


def _build_einsum(equation: str, inputs: Tensor, weight: Tensor, outputs: Tensor) -> AffineLayer:
    factors, _, result = equation.partition("->")
    source, _, other = factors.partition(",")
    explanations = next(letter for letter in string.ascii_letters if letter not in equation)
    transposed_equation = f"{explanations}{result},{other}->{explanations}{source}"
    is_dense = source[:-1] == result[:-1] and source[-1] != result[-1:] and inputs.shape[:-1] == outputs.shape[:-1]
    return AffineLayer(
        inputs,
        outputs,
        weight,
        None,
        lambda activations, weight: torch.einsum(equation, activations, weight),
        lambda signal, weight: sum_to_shape(torch.einsum(transposed_equation, signal, weight), inputs.shape),
        -1 if is_dense else None,
    )


def reshape_per_channel(values: Tensor, axis_count: int) -> Tensor:
    """Return `values` (channels,) shaped (channels, 1, ...) with `axis_count` axes."""
    return values.reshape(-1, *[1] * (axis_count - 1))


def build_stored_norm_layer(node: Node) -> AffineLayer:
    """Return a batch or instance norm that uses running statistics as one weight and one bias for each channel."""
    # `torch.batch_norm` takes the affine parameters first, and `functional.batch_norm` the statistics.
    is_affine_first = node.function in (torch.batch_norm, torch.instance_norm)
    statistics_position, affine_position = (3, 1) if is_affine_first else (1, 3)
    mean = node.get_argument(statistics_position, "running_mean")
    variance = node.get_argument(statistics_position + 1, "running_var")
    weight = node.get_argument(affine_position, "weight")
    bias = node.get_argument(affine_position + 1, "bias")
    scale = (variance + node.get_argument(7, "eps", 1e-5)).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    outputs = node.output.tensor
    scale, shift = (reshape_per_channel(values, outputs.ndim - 1) for values in (scale, shift))
    return AffineLayer(node.inputs[0].tensor, outputs, scale, shift, torch.mul, torch.mul)


def fold_batch_norm(layer: AffineLayer, norm: AffineLayer) -> AffineLayer:
    """Return one layer that computes `layer` followed by the batch norm `norm`."""
    assert norm.bias is not None
    bias = norm.bias if layer.bias is None else layer.bias * norm.weight + norm.bias
    weight = layer.weight * reshape_per_channel(norm.weight, layer.weight.ndim)
    return replace(layer, outputs=norm.outputs, weight=weight, bias=bias)
