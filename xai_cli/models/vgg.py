"""VGG's convolutions, under timm's layer names and with its weights.

Nine tenths of VGG's weights are in its ImageNet dense layers, which a new head does not need. Building those and
importing timm would take longer than the rest of a run on cached features.
"""

import re

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
lazy from huggingface_hub import hf_hub_download

from xai_cli.models.hub_cache import WEIGHTS_FILENAME, find_cached_weights

VGG_NAME = re.compile(r"vgg(11|13|16|19)(_bn)?(\.tv_in1k)?")
_STAGE_DEPTHS = {"11": (1, 1, 2, 2, 2), "13": (2, 2, 2, 2, 2), "16": (2, 2, 3, 3, 3), "19": (2, 2, 4, 4, 4)}


class PooledFeatures(nn.Module):
    """A sequence of layers followed by global average pooling."""

    def __init__(self, layers: list[nn.Module]) -> None:
        super().__init__()
        self.features = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return self.features(x).mean((2, 3))


def create_vgg_trunk(name: re.Match[str], channels: int, pretrained: bool) -> PooledFeatures:
    """Build the variant that `name`, a match of `VGG_NAME`, describes. Its output is (images, 512)."""
    layers: list[nn.Module] = []
    for depth, width in zip(_STAGE_DEPTHS[name[1]], (64, 128, 256, 512, 512), strict=True):
        for _ in range(depth):
            norm = [nn.BatchNorm2d(width)] if name[2] else []
            layers += [nn.Conv2d(channels, width, 3, padding=1), *norm, nn.ReLU(inplace=True)]
            channels = width
        layers.append(nn.MaxPool2d(2))
    trunk = PooledFeatures(layers)
    if pretrained:
        repository = f"timm/vgg{name[1]}{name[2] or ''}.tv_in1k"
        weights = load_file(find_cached_weights(repository) or hf_hub_download(repository, WEIGHTS_FILENAME))
        if layers[0].in_channels == 1:  # a grey image has three equal colour channels
            weights["features.0.weight"] = torch.sum(weights["features.0.weight"], 1, keepdim=True)
        trunk.load_state_dict({key: weights[key] for key in trunk.state_dict()})
    return trunk
