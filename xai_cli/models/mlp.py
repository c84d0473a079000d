"""The table network: an ensemble of MLPs as one module, built from operators that LRP follows."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from xai_cli.models.step_units import expand_step_units

type Weights = dict[str, Tensor]


def create_linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    """Return a layer with `weight` (inputs, outputs) and `bias`, without advancing the random number generator."""
    with torch.random.fork_rng(devices=[]):  # the meta device would import torch's decompositions, for 0.4 s
        layer = nn.Linear(1, 1)
    layer.in_features, layer.out_features = weight.shape
    layer.weight = nn.Parameter(weight.T.contiguous())
    layer.bias = nn.Parameter(bias.flatten().clone())
    return layer


class Ensemble(nn.Module):
    """The members' hidden layers in parallel, under one output layer that averages them.

    Args:
        weights: `weight0`, `bias0`, ..., each (models, members, inputs or 1, outputs). Optionally `step_units`
            (models, units, 2), whose outputs are appended to the inputs, and `relu`, which replaces SELU by ReLU.
        model_index: The index on the first axis.
        member: The index of one member to build alone, or None for all.

    Example:
        `Ensemble(weights, 0)(inputs)` maps (rows, inputs) to (rows, labels).
    """

    def __init__(self, weights: Mapping[str, Tensor], model_index: int, member: int | None = None) -> None:
        super().__init__()
        members = slice(None) if member is None else slice(member, member + 1)
        depth = sum(name.startswith("weight") for name in weights)
        *hidden_layers, (output_weight, output_bias) = [
            (weights[f"weight{layer}"][model_index, members], weights[f"bias{layer}"][model_index, members])
            for layer in range(depth)
        ]
        self.steps = None
        if "step_units" in weights:
            units = weights["step_units"][model_index]
            input_count = weights["weight0"].shape[2] - len(units)
            self.steps = nn.Sequential(create_linear(*expand_step_units(units, input_count)), nn.Hardtanh())
        activation = nn.ReLU if "relu" in weights else nn.SELU
        self.members = nn.ModuleList(
            nn.Sequential(
                *[*(create_linear(weight[index], bias[index]), activation()) for weight, bias in hidden_layers]
            )
            for index in range(len(output_weight))
        )
        self.output = create_linear(output_weight.flatten(0, 1) / len(output_weight), output_bias.mean(0))
        self.eval().requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        if self.steps is not None:
            x = torch.cat([x, self.steps(x)], 1)
        hidden = [member(x) for member in self.members]
        return self.output(torch.cat(hidden, 1) if len(hidden) > 1 else hidden[0])
