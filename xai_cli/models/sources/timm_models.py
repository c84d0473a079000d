"""timm's models: by registered name, from the Hugging Face hub (`hf-hub:`), or from a directory (`local-dir:`)."""

import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
lazy import timm

from xai_cli.errors import InputError, suggest_choice
from xai_cli.models.checkpoint import load_weights, strip_wrapper_prefix
from xai_cli.models.hub_cache import find_cached_weights
from xai_cli.models.sources.base import ModelSource, PretrainedHead


class TimmSource(ModelSource):
    """For example `resnet18.a1_in1k`, `hf-hub:timm/resnet18.a1_in1k` or `local-dir:/models/tb`."""

    @cached_property
    def _settings(self) -> dict[str, Any]:
        """The model's `pretrained_cfg`, over timm's defaults. timm omits the keys whose value is None."""
        if ":" in self.name:
            skeleton: Any = timm.create_model(self.name, device="meta")
            settings = skeleton.pretrained_cfg | {"num_classes": skeleton.num_classes}
        else:
            settings = self._get_registered_settings()
        return timm.models.PretrainedCfg().to_dict() | settings

    def _get_registered_settings(self) -> dict[str, Any]:
        try:
            settings = timm.models.get_pretrained_cfg(self.name)
        except RuntimeError:  # an unknown tag
            settings = None
        if settings is None:
            choices = timm.list_pretrained(f"{self.name.partition('.')[0]}.*") or timm.list_models()
            raise InputError(
                f"model.name is {self.name!r}, which is no timm model. {suggest_choice(self.name, choices)}"
            )
        return settings.to_dict()

    def get_normalization(self) -> dict[str, Any]:
        settings = self._settings
        return {"size": settings["input_size"][-1], "mean": list(settings["mean"]), "std": list(settings["std"])}

    def get_resizing(self, size: int) -> dict[str, Any]:
        settings = self._settings
        if settings["crop_mode"] not in ("center", "squash"):
            raise InputError(f"timm pads the images of {self.name}, which xai cannot. Set model.crop as in training.")
        return {
            "crop": size / math.floor(size / settings["crop_pct"]),  # timm rounds the resized side down
            "interpolation": settings["interpolation"],
            "squash": settings["crop_mode"] == "squash",
        }

    def get_head(self) -> PretrainedHead | None:
        if ":" not in self.name or not self._settings["num_classes"]:
            return None
        names = self._settings.get("label_names")
        if isinstance(names, dict):
            names = [names.get(str(index), f"output_{index}") for index in range(self._settings["num_classes"])]
        return PretrainedHead(self._settings["num_classes"], names)

    def create_network(self, size: int, channels: int, pretrained: bool, **options: Any) -> nn.Module:
        if self._settings["fixed_input_size"]:
            options["img_size"] = size
        # A registered name fixes its weights, whereas a repository that is named directly may have been updated.
        repository = self._settings.get("hf_hub_id") if pretrained and ":" not in self.name else None
        if repository and "hf_hub_filename" not in self._settings and (path := find_cached_weights(repository)):
            options["pretrained_cfg_overlay"] = {"file": path}
        return timm.create_model(self.name, pretrained, in_chans=channels, **options)

    def create_backbone(self, size: int, channels: int, pretrained: bool) -> nn.Module:
        return self.create_network(size, channels, pretrained, num_classes=0)

    def create_classifier(self, size: int, channels: int, weights: Mapping[str, Tensor], source: Path) -> nn.Module:
        skeleton = self.create_network(size, channels, False, device="meta")
        paths = skeleton.pretrained_cfg["classifier"]  # type: ignore[index]
        weight_key = f"{paths if isinstance(paths, str) else paths[0]}.weight"
        class_count = len(strip_wrapper_prefix(weights, skeleton, source).get(weight_key, torch.empty(1)))
        network = self.create_network(size, channels, False, num_classes=class_count)
        load_weights(network, weights, source)
        return network
