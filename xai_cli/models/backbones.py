"""Image networks by name, the built-in ones, and a backbone joined to a head."""

import hashlib
import json
import logging
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn
lazy from huggingface_hub import constants as hub_constants

from xai_cli.errors import InputError
from xai_cli.models.sources import torchvision_models
from xai_cli.models.sources.base import ModelSource
from xai_cli.models.sources.timm_models import TimmSource
from xai_cli.models.sources.transformers_models import TransformersSource
from xai_cli.models.vgg import VGG_NAME, PooledFeatures, create_vgg_trunk

IMAGENET = {"size": 224, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
DEFAULT_BACKBONE = "resnet18.a1_in1k"
SMALL_CNN = "small-cnn"
# Guides to hub mirrors set HF_HUB_ETAG_TIMEOUT=1500000000, which overflows in the HTTP client's call to epoll.
_MAX_TIMEOUT_SECONDS = 86_400
_SMALL_CNN_LAYERS = ((16, 2), (32, 2), (32, 1), (64, 1))  # width and stride


class Classifier(nn.Module):
    """A backbone and its head. `head` is None for a model whose backbone returns the logits itself."""

    def __init__(self, backbone: nn.Module, head: nn.Module | None) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.backbone(x))


class _SmallCnnSource(ModelSource):
    """Needs no download, and trains from scratch in seconds on small images."""

    def get_normalization(self) -> dict[str, Any]:
        return {"size": 64, "mean": [0.5] * 3, "std": [0.25] * 3}

    def create_network(self, size: int, channels: int, pretrained: bool) -> nn.Module:
        raise InputError(f"{SMALL_CNN} has no classifier of its own to load. To reuse a trained one, use --from RUN.")

    def create_backbone(self, size: int, channels: int, pretrained: bool) -> nn.Module:
        layers: list[nn.Module] = []
        for width, stride in _SMALL_CNN_LAYERS:
            convolution = nn.Conv2d(channels, width, 3, stride, padding=1)
            nn.init.kaiming_normal_(convolution.weight)
            layers += [convolution, nn.ReLU()]
            channels = width
        return PooledFeatures(layers)


class _VggSource(TimmSource):
    """timm's VGG, whose backbone is built without timm."""

    def get_normalization(self) -> dict[str, Any]:
        return IMAGENET

    def create_backbone(self, size: int, channels: int, pretrained: bool) -> nn.Module:
        match = VGG_NAME.fullmatch(self.name)
        assert match
        return create_vgg_trunk(match, channels, pretrained)


def _select_source(name: str) -> ModelSource:
    if name == SMALL_CNN:
        return _SmallCnnSource(name)
    if VGG_NAME.fullmatch(name):
        return _VggSource(name)
    if name.startswith(torchvision_models.PREFIX):
        return torchvision_models.TorchvisionSource(name)
    if name.startswith(("hf-hub:", "hf_hub:", "local-dir:")) or not ("/" in name or Path(name).is_absolute()):
        return TimmSource(name)
    config_path = Path(name, "config.json")
    if config_path.is_file() and "architecture" in json.loads(config_path.read_bytes()):
        return TimmSource(f"local-dir:{name}")
    return TimmSource(f"hf-hub:{name}") if name.startswith("timm/") else TransformersSource(name)


@contextmanager
def open_model_source(name: str) -> Generator[ModelSource]:
    """Yield the library that `name` belongs to, and report its failures as an `InputError`.

    Example:
        >>> with open_model_source("torchvision:resnet18") as source:
        ...     backbone = source.create_backbone(224, 3, pretrained=False)
    """
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    hub_constants.HF_HUB_ETAG_TIMEOUT = min(hub_constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    try:
        yield _select_source(name)
    except InputError, MemoryError:
        raise
    except Exception as error:  # the libraries and the hub's client raise many types
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"The model {name} could not be loaded ({reason}). Check model.name. Published weights are downloaded on "
            "first use: go online once, copy the download cache, or give model.weights."
        ) from None


def get_preprocessing_defaults(name: str) -> dict[str, Any]:
    """Return the `size`, `mean` and `std` that the named model was trained with."""
    with open_model_source(name) as source:
        return source.get_normalization()


def create_backbone(name: str, size: int, channels: int, pretrained: bool) -> nn.Module:
    """Return the named network without its classifier. It maps (images, channels, size, size) to pooled features."""
    with open_model_source(name) as source:
        return source.create_backbone(size, channels, pretrained)


def hash_parameters(model: nn.Module) -> str:
    """Return the SHA-256 digest of the values of `model`'s parameters."""
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().cpu().contiguous().numpy().data)
    return digest.hexdigest()
