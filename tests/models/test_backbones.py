import selectors
import socket
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from huggingface_hub import constants
from safetensors.torch import save_file

from xai_cli.errors import InputError
from xai_cli.models.backbones import create_backbone, get_preprocessing_defaults, open_model_source


def load_classifier(name, size, channels, weights):
    with open_model_source(name) as source:
        return source.create_classifier(size, channels, weights, Path()).eval()


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_vit"])
@pytest.mark.parametrize("channels", [1, 3])
def test_checkpoint_gives_timm_outputs(name, channels):
    size = {"img_size": 32} if "vit" in name else {}
    peer = timm.create_model(name, num_classes=5, in_chans=channels, **size).eval()
    x = torch.randn(2, channels, 32, 32)
    weights = {f"model.{key}": tensor for key, tensor in peer.state_dict().items()}
    torch.testing.assert_close(load_classifier(name, 32, channels, weights)(x), peer(x))
    expected = timm.data.resolve_model_data_config(timm.create_model(name))
    assert get_preprocessing_defaults(name) == {
        "size": expected["input_size"][1],
        "mean": [*expected["mean"]],
        "std": [*expected["std"]],
    }


def test_checkpoint_gives_torchvision_outputs_and_backbone_gives_features():
    peer = torchvision.models.shufflenet_v2_x0_5(num_classes=5).eval()
    x = torch.randn(2, 3, 32, 32)
    name = "torchvision:shufflenet_v2_x0_5"
    torch.testing.assert_close(load_classifier(name, 32, 3, peer.state_dict())(x), peer(x))
    assert create_backbone(name, 32, 3, pretrained=False).eval()(x).shape == (2, peer.fc.in_features)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet18x", r"no timm model\. Did you mean 'resnet18"),
        ("resnet18.no_such_tag", r"no timm model\. (Did you mean|Choose from) 'resnet18"),
        ("local-dir:absent", "could not be loaded.*config.json"),
        ("torchvision:resnet19", "no torchvision classifier. Did you mean 'resnet18'"),
        ("torchvision:resnet18.IMAGENET1K_V9", "Did you mean 'IMAGENET1K_V1'"),
        ("torchvision:googlenet", "transform_input"),
        ("torchvision:squeezenet1_1", "does not end in a dense layer"),
    ],
)
def test_unusable_name_is_refused_with_remedy(name, message):
    with pytest.raises(InputError, match=message):
        get_preprocessing_defaults(name)
        create_backbone(name, 32, 3, pretrained=False)


def test_the_timeout_that_hub_mirrors_ask_for_can_be_polled(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    first, second = socket.socketpair()
    with open_model_source("resnet18"), first, second, selectors.DefaultSelector() as selector:
        selector.register(first, selectors.EVENT_WRITE)
        assert selector.select(constants.HF_HUB_ETAG_TIMEOUT)


def test_failed_download_is_explained(monkeypatch):
    def raise_connection_error(*_):
        raise ConnectionError

    monkeypatch.setattr("xai_cli.models.vgg.hf_hub_download", raise_connection_error)
    with pytest.raises(InputError, match="go online once"):
        create_backbone("vgg11.tv_in1k", 32, 3, pretrained=True)


@pytest.mark.parametrize("name", ["vgg11.tv_in1k", "test_resnet.r160_in1k"])
def test_cached_weights_give_timm_features_without_a_request(name, tmp_path, monkeypatch):
    with torch.device("meta"):
        peer = timm.create_model(name)
    if "vgg" in name:
        del peer.pre_logits, peer.head  # 500 MB that the backbone does not read
    for module in peer.to_empty(device="cpu").eval().modules():
        getattr(module, "reset_parameters", lambda: None)()
    snapshot = tmp_path / f"models--timm--{name}" / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    save_file(peer.state_dict(), snapshot / "model.safetensors")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for module in ("xai_cli.models.vgg", "timm.models._hub"):
        monkeypatch.setattr(f"{module}.hf_hub_download", None)
    x = torch.randn(1, 3, 64, 64)
    expected = peer.forward_features(x).mean((2, 3))
    torch.testing.assert_close(create_backbone(name, 64, 3, pretrained=True).eval()(x), expected)
