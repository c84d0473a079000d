"""Attention, fused or written out, and other matrix products.

CP-LRP (Ali et al. 2022) holds the attention weights constant. AttnLRP (Achtibat et al. 2024) gives each factor of a
matrix product half of the relevance, and linearizes the softmax.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from xai_cli.attribution.backward import InputSignals, sum_to_shape
from xai_cli.attribution.handlers.linear import propagate_homogeneous, propagate_weighted_layer
from xai_cli.attribution.layers import build_contraction_layer
from xai_cli.attribution.propagation import LRP_OPERATORS, Propagation
from xai_cli.preset_names import ATTN_LRP
from xai_cli.tracing import operators
from xai_cli.tracing.analysis import Multiplier
from xai_cli.tracing.graph import Node, Value, get_tensor


@LRP_OPERATORS.register_handler(*operators.CONTRACTIONS)
def propagate_contraction(node: Node, relevance: Tensor, propagation: Propagation) -> InputSignals:
    """Share equally among the factors that are not held constant, and by the ε rule within each factor."""
    if operators.is_weighted(node):
        return propagate_weighted_layer(node, relevance, propagation)
    operands = operators.get_contraction_operands(node)
    if len(operands) != 2:
        return propagate_homogeneous(node, relevance, propagation)
    kinds = [propagation.analysis.multipliers.get(value) for value in node.inputs]
    variable_kinds = (None, Multiplier.ATTENTION) if propagation.rules.attention == ATTN_LRP else (None,)
    indices = [index for index, kind in enumerate(kinds) if kind in variable_kinds] or [0, 1]
    ratio = propagation.divide_by_output(node, relevance).div_(len(indices))
    layers = {index: build_contraction_layer(node, index) for index in indices}
    return [
        (node.inputs[index], layer.transpose(ratio, layer.weight).mul_(layer.inputs)) for index, layer in layers.items()
    ]


@LRP_OPERATORS.register_handler(*operators.SOFTMAXES)
def propagate_softmax(node: Node, relevance: Tensor, propagation: Propagation) -> InputSignals:
    """R_i = x_i (R_i − s_i Σ_j R_j), proposition 3.1 of AttnLRP. The constant term of the linearization is lost."""
    source = node.inputs[0]
    weights = node.output.tensor
    axis = node.get_argument(1, "dim")
    if axis is None:
        raise LRP_OPERATORS.create_error(node, "without `dim`")
    axis = axis % weights.ndim - weights.ndim
    scores = source.tensor.masked_fill(weights == 0, 0)  # a masked score is −∞
    propagation.record_terms(node.output, lost=relevance * _compute_lost_fraction(scores, weights, axis))
    return [(source, _compute_score_gradient(relevance, weights, axis).mul_(scores))]


def _compute_score_gradient(relevance: Tensor, weights: Tensor, axis: int) -> Tensor:
    return torch.addcmul(relevance, weights, relevance.sum(axis, keepdim=True), value=-1)


def _compute_lost_fraction(scores: Tensor, weights: Tensor, axis: int) -> Tensor:
    return (1 + (weights * scores).sum(axis, keepdim=True)) - scores


class AttentionTensors(NamedTuple):
    """The intermediate results of `scaled_dot_product_attention`, with keys and values repeated for each head.

    Attributes:
        scaled_query: The query times the scale.
        key: (..., key tokens, features).
        value: (..., key tokens, features).
        products: `scaled_query @ key.mT`.
        scores: `products` with the mask applied.
        weights: `softmax(scores)`.
    """

    scaled_query: Tensor
    key: Tensor
    value: Tensor
    products: Tensor
    scores: Tensor
    weights: Tensor


def compute_attention_tensors(node: Node) -> AttentionTensors:
    """Recompute what the fused attention `node` does not store."""
    query, key, value = (get_tensor(node.get_argument(*named)) for named in enumerate(("query", "key", "value")))
    if node.get_argument(7, "enable_gqa"):
        key, value = (tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], -3) for tensor in (key, value))
    scale = node.get_argument(6, "scale")
    scaled_query = query * (query.shape[-1] ** -0.5 if scale is None else scale)
    products = scaled_query @ key.mT
    mask = get_tensor(node.get_argument(3, "attn_mask"))
    if node.get_argument(5, "is_causal"):
        mask = torch.ones(products.shape[-2:], dtype=torch.bool, device=products.device).tril()
    if mask is None:
        return AttentionTensors(scaled_query, key, value, products, products, products.softmax(-1))
    scores = products.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else products + mask
    # torch gives 0 for a query whose keys are all masked.
    return AttentionTensors(scaled_query, key, value, products, scores, scores.softmax(-1).nan_to_num_())


@LRP_OPERATORS.register_handler(operators.ATTENTION)
def propagate_attention(node: Node, relevance: Tensor, propagation: Propagation) -> InputSignals:
    """Give the same relevance as the handlers above give to `softmax(query @ key.mT * scale + mask) @ value`."""
    if node.get_argument(4, "dropout_p"):
        raise LRP_OPERATORS.create_error(node, "with `dropout_p` above 0 in evaluation mode")
    tensors = compute_attention_tensors(node)
    value = node.get_argument(2, "value")
    ratio = propagation.divide_by_output(node, relevance)
    signals: list[tuple[Value, Tensor]] = []
    has_variable_weights = any(isinstance(argument, Value) for argument in _get_score_arguments(node))
    if has_variable_weights and (propagation.rules.attention == ATTN_LRP or not isinstance(value, Value)):
        if isinstance(value, Value):
            ratio.div_(2)
        signals += _propagate_weights(node, tensors, (ratio @ tensors.value.mT).mul_(tensors.weights), propagation)
    if isinstance(value, Value):
        value_relevance = torch.einsum("...qk,e...qd->e...kd", tensors.weights, ratio).mul_(tensors.value)
        signals.append((value, _sum_shared_heads(value_relevance, value, node)))
    return signals


def _get_score_arguments(node: Node) -> tuple[object, object, object]:
    return node.get_argument(0, "query"), node.get_argument(1, "key"), node.get_argument(3, "attn_mask")


def _propagate_weights(
    node: Node, tensors: AttentionTensors, relevance: Tensor, propagation: Propagation
) -> list[tuple[Value, Tensor]]:
    """Propagate the relevance of the attention weights to the query, the key and the mask."""
    query, key, mask = _get_score_arguments(node)
    scores = tensors.scores.masked_fill(tensors.weights == 0, 0)
    lost = relevance * _compute_lost_fraction(scores, tensors.weights, -1)
    propagation.record_terms(node.output, lost=lost.sum(-1, keepdim=True))
    gradient = _compute_score_gradient(relevance, tensors.weights, -1)
    factor_count = isinstance(query, Value) + isinstance(key, Value)
    signals = []
    if isinstance(query, Value):
        query_relevance = (gradient @ tensors.key).mul_(tensors.scaled_query).div_(factor_count)
        signals.append((query, sum_to_shape(query_relevance, query.tensor.shape)))
    if isinstance(key, Value):
        key_relevance = (gradient.mT @ tensors.scaled_query).mul_(tensors.key).div_(factor_count)
        signals.append((key, _sum_shared_heads(key_relevance, key, node)))
    constant_scores = None if factor_count else tensors.products
    if mask is not None and get_tensor(mask).is_floating_point():
        offsets = scores - tensors.products
        if isinstance(mask, Value):
            signals.append((mask, sum_to_shape(gradient * offsets, mask.tensor.shape)))
        else:
            constant_scores = offsets
    if constant_scores is not None:
        propagation.record_terms(node.output, absorbed=(gradient * constant_scores).sum(-1, keepdim=True))
    return signals


def _sum_shared_heads(relevance: Tensor, value: Value, node: Node) -> Tensor:
    if node.get_argument(7, "enable_gqa"):
        relevance = relevance.unflatten(-3, (value.tensor.shape[-3], -1)).sum(-3)
    return sum_to_shape(relevance, value.tensor.shape)
