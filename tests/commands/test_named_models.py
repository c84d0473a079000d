"""Image classifiers named by library, hub or directory. Their outputs are compared with their own library's."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file

from tests.cohort import read_notes, read_record, read_result, run_without_report
from tests.cohort import use_temporary_directory as use_temporary_directory
from tests.running import run_refused
from xai_cli.datasets.images.synthetic import plant_shapes

CLASSES = ["disc", "square", "triangle"]
DATA = "data.path=labels.csv"


@pytest.fixture
def images(tmp_path):
    """Images that are not square, so that a wrong crop shows."""
    files = pd.read_csv(plant_shapes(tmp_path, 9))["file"]
    for file in files:
        Image.open(file).resize((90, 70)).save(file)
    return [Image.open(file) for file in files]


@torch.no_grad()
def apply_peer(model, transform, images):
    return model.eval()(torch.stack([transform(image) for image in images]))


def assert_logits_equal(directory, expected, labels=CLASSES, tolerance=1e-4):
    assert expected.std(0).min() > 5 * tolerance
    np.testing.assert_allclose(read_result(directory, "predictions")[labels], expected, atol=tolerance)


def create_timm_model(**settings):
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=3, pretrained_cfg_overlay=settings)
    model.fc.weight.data *= 30
    return model, timm.data.create_transform(**timm.data.resolve_model_data_config(model))


def test_timm_checkpoint_gets_timm_interpolation_and_crop(images):
    model, transform = create_timm_model()
    save_file(model.state_dict(), "net.safetensors")
    options = (DATA, "model.weights=net.safetensors")
    earlier = run_without_report("train-ml", *options, "model.name=test_resnet")
    for directory in (earlier, run_without_report("predict", "--from", earlier)):
        assert_logits_equal(directory, apply_peer(model, transform, images))
    uncropped = run_without_report(
        "predict", *options, "model.name=test_resnet", "model.crop=none", "model.interpolation=bilinear"
    )
    assert read_record(uncropped)["preprocessing"].items() >= {"crop": None, "interpolation": "bilinear"}.items()
    assert "model.name=TIMM_NAME" in run_refused("train-ml", *options)
    assert "Keys missing" in run_refused("train-ml", *options, "model.name=test_efficientnet")


@pytest.mark.parametrize("prefix", ["local-dir:", ""])
def test_timm_directory_keeps_head_whose_labels_match(images, prefix):
    model, transform = create_timm_model(crop_mode="squash", crop_pct=0.9)
    labels = ["Triangle", "disc", "square"]
    timm.models._hub.save_for_hf(model, "published", model_config={"label_names": labels}, safe_serialization=True)
    earlier = run_without_report("train-ml", DATA, f"model.name={prefix}published")
    for directory in (earlier, run_without_report("predict", "--from", earlier)):
        assert_logits_equal(directory, apply_peer(model, transform, images), [label.lower() for label in labels])


def test_head_for_other_labels_is_replaced(images):
    timm.models._hub.save_for_hf(
        create_timm_model()[0], "published", model_config={"label_names": [*"abc"]}, safe_serialization=True
    )
    directory = run_without_report("train-ml", DATA, "model.name=local-dir:published")
    assert read_record(directory)["labels"] == CLASSES
    assert "serves as a backbone" in read_notes(directory)
    assert read_record(run_without_report("predict", DATA, "model.name=local-dir:published", "model.head=pretrained"))[
        "labels"
    ] == [*"abc"]


def test_timm_directory_without_label_names_serves_as_a_backbone(images):
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), "published", safe_serialization=True)
    directory = run_without_report("train-ml", DATA, "model.name=local-dir:published")
    assert read_record(directory)["labels"] == CLASSES
    assert "serves as a backbone" in read_notes(directory)


def test_torchvision_checkpoint_gets_torchvision_transform(images):
    model = torchvision.models.shufflenet_v2_x0_5(num_classes=3)
    transform = torchvision.models.ShuffleNet_V2_X0_5_Weights.DEFAULT.transforms()
    for layer in model.modules():
        layer.momentum = None  # so that one pass sets batch norm's statistics
    model(torch.stack([transform(image) for image in images]))
    torch.save(model.state_dict(), "net.pt")
    directory = run_without_report("predict", DATA, "model.name=torchvision:shufflenet_v2_x0_5", "model.weights=net.pt")
    assert_logits_equal(directory, apply_peer(model, transform, images), tolerance=1e-3)


def save_transformers_model(kind, **processor_options):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    shared = {"id2label": dict(enumerate(CLASSES)), "initializer_range": 0.2}
    if kind == "vit":
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        model = transformers.ViTForImageClassification(
            transformers.ViTConfig(image_size=32, patch_size=8, **sizes, **shared)
        )
        processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32}, **processor_options)
    else:
        config = transformers.ConvNextConfig(num_stages=2, hidden_sizes=[8, 8], depths=[1, 1], **shared)
        model = transformers.ConvNextForImageClassification(config)
        processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, **processor_options)
    model.save_pretrained("published")
    processor.save_pretrained("published")
    return model.eval(), processor


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["vit", "convnext"])
def test_transformers_directory_in_every_kind_of_command(images, kind):
    model, processor = save_transformers_model(kind)
    expected = model(**processor(images, return_tensors="pt")).logits.detach()
    earlier = run_without_report("train-ml", DATA, "model.name=published")
    # transformers resizes tensors, which round a few pixels differently from Pillow.
    assert_logits_equal(earlier, expected, tolerance=5e-3)
    explained = run_without_report("explain-lrp", "--from", earlier, "lrp.max_images=2", "lrp.rule=epsilon")
    assert read_result(explained, "conservation")["residual"].abs().max() < 1e-3
    assert len(
        read_result(
            run_without_report("extract-concepts", DATA, "model.name=published", "model.head=new", "concepts.k=2"),
            "scores",
        )
    )


@pytest.mark.slow
def test_transformers_code_never_runs_and_unknown_steps_are_refused(images):
    transformers = pytest.importorskip("transformers")
    save_transformers_model("vit")
    transformers.MobileViTImageProcessor(
        size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}
    ).save_pretrained("published")
    assert "does more than resize" in run_refused("predict", DATA, "model.name=published")  # it swaps red and blue
    Path("published/custom.py").write_text("open('ran', 'w').close()")
    Path("published/config.json").write_text(
        json.dumps({"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}})
    )
    assert "could not be loaded" in run_refused("predict", DATA, "model.name=published")
    assert not Path("ran").exists()
