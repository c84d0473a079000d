"""A GPU stalls whenever the host reads one of its values. Count those reads on a CPU."""

import pytest
import timm
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests.attribution.networks import RULES, VARIANTS, build_mlp, sample_normal
from xai_cli import explain

SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class SynchronizationCounter(TorchDispatchMode):
    """Counts the operators that return a Python value, or whose output shape depends on the data."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_integer_indexing = func is torch.ops.aten.index.Tensor and all(
            index is None or index.dtype != torch.bool for index in args[1]
        )
        self.count += not SYNCHRONIZING_TAGS.isdisjoint(func.tags) and not is_integer_indexing
        return func(*args, **(kwargs or {}))


def count_synchronizations(model, x, **options):
    with SynchronizationCounter() as counter:
        explain(model, x, **options)
    return counter.count


def test_the_counter_sees_a_branch_on_data():
    with SynchronizationCounter() as counter:
        assert torch.ones(3).amin() > 0
    assert counter.count == 1


@pytest.mark.parametrize("rule", [*RULES, "bounded"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_dense_rules_do_not_synchronize_per_layer(variant, rule):
    model = build_mlp((6,) * 6, nn.ReLU)
    # Validating x takes two reads for each call, and finding V3's number of slots takes one for each batch.
    assert count_synchronizations(model, sample_normal(4, 6), variant=variant, rule=rule) == 2 + (variant == "v3")


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext", "test_vit"])
def test_image_models_do_not_synchronize_per_layer_or_image(name):
    options = {"img_size": 32, "depth": 2} if name == "test_vit" else {}
    model = timm.create_model(name, num_classes=3, **options)
    x = sample_normal(3, 3, 32, 32)
    explain(model, x[:1])  # a blockwise preset traces the layouts of a model's blocks once
    assert count_synchronizations(model, x, variant="v3", labels=[0, 2], bounds=(-9, 9), attention="attn-lrp") == 2
