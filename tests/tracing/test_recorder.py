"""Module paths, in-place writes, and the batch axis."""

import pytest
import torch
from torch import nn

from tests.attribution import naive
from tests.attribution.networks import (
    FunctionModule,
    assert_conserved,
    assert_near,
    build_between_layers,
    build_mlp,
    sample_normal,
)
from xai_cli import InputError, explain
from xai_cli.tracing.recorder import trace_model
from xai_cli.tracing.row_axes import infer_row_axes

MATRIX = sample_normal(6, 6, seed=3)
OPTIONS = {"variant": "v1", "epsilon": 1e-13}


def test_nodes_know_their_module():
    block = FunctionModule(lambda module, x: x + module.mlp.forward(x), mlp=build_mlp((6, 4, 6)))
    graph = trace_model(nn.Sequential(block, nn.Tanh()), sample_normal(2, 6))
    expected = [("linear", "0.mlp.0"), ("selu", "0.mlp.1"), ("linear", "0.mlp.2"), ("add", "0"), ("tanh", "1")]
    assert [(node.name, node.module_path) for node in graph.nodes.values()] == expected


def apply_relu_to_slice(h):
    h[:, :2].relu_()
    return h


def assign_column(h):
    h[:, 0] = 1
    return h


def add_to_slice(h):
    h[:, 2:] += h.flip(1)[:, 2:]
    return h


def fill_buffer(h):
    buffer = torch.ones(len(h), 6, dtype=h.dtype)
    buffer[:, 1:4] = h[:, :3]
    buffer[:, 3:].add_(h[:, 3:])
    return buffer


def split_into_windows(h):
    windows = h.reshape(-1, 2)
    return (windows + windows.flip(1) / 2 + 1).view(-1, 6)


LINEAR_FUNCTIONS = {
    "slice-write": apply_relu_to_slice,
    "assignment": assign_column,
    "augmented-assignment": add_to_slice,
    "buffer": fill_buffer,
    "windows": split_into_windows,
    "transposed": lambda h: (h.T + 1).T,
    "weights-first": lambda h: (MATRIX @ h.T + 1).T,
    "einsum": lambda h: (torch.einsum("ij,bj->ib", MATRIX, h) + 1).T,
    "vector": lambda h: h + (h @ MATRIX[0])[:, None] + nn.functional.linear(h, MATRIX[1])[:, None],
    "stacked": lambda h: (torch.stack([h] * 6) + 1).sum(0),
    "expanded": lambda h: (h.expand(6, len(h), 6) + 1).mean(0),
    "members-first": lambda h: (torch.stack([h, 2 * h]).flatten(0, 1) + 1).unflatten(0, (2, -1))[1],
    "where": lambda h: torch.where(h > 0, h, 0.5) + h.gather(1, h.argsort(1)),
    "empty-slice": lambda h: torch.cat([h[:, :0], h], 1),
    "doubled-batch": lambda h: (torch.cat([h, 2 * h]) + 1)[len(h) :],
    "one-row-at-a-time": lambda h: torch.stack([row + 1 for row in h]),
}


@pytest.mark.parametrize("name", LINEAR_FUNCTIONS)
def test_each_row_keeps_its_relevance_and_its_account(name):
    model = build_between_layers(LINEAR_FUNCTIONS[name])
    x = sample_normal(6, 6)  # as many rows as units, so that shapes do not tell the axes apart
    explanation = explain(model, x, **OPTIONS)
    assert_near(explanation.relevance, naive.compute_input_times_gradient(model, x), 1e-7)
    assert_conserved(explanation)
    with torch.no_grad():
        is_batched = infer_row_axes(trace_model(model, x)) is not None
    assert is_batched == (name not in ("doubled-batch", "one-row-at-a-time"))


@pytest.mark.parametrize(
    "function",
    [
        lambda h: h - h.mean(0),
        lambda h: h / h.std(),
        lambda h: h + h[:1],
        lambda h: (h @ h.T).softmax(1) @ h,
        lambda h: nn.functional.scaled_dot_product_attention(h, h, h),
    ],
)
def test_a_model_that_mixes_rows_is_refused(function):
    with pytest.raises(InputError, match="depends on the other rows"):
        explain(build_between_layers(function), sample_normal(6, 6))


def test_a_stale_view_is_refused():
    def read_after_write(h):
        view = h[:, :]
        h.relu_()
        return view

    with pytest.raises(InputError, match="through a view"):
        explain(build_between_layers(read_after_write), sample_normal(2, 6))
