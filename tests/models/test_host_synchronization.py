"""The number of times that the host waits for a GPU does not grow with the number of steps or images."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.simulated_gpu import simulate_gpu
from xai_cli.concepts.feature_extraction import FeatureExtractor, MemoryStore
from xai_cli.concepts.feature_info import FeatureInfo
from xai_cli.models.finetuning import FineTuner
from xai_cli.models.losses import compute_logistic_loss
from xai_cli.models.stack import Candidate, MLPConfig, Stack
from xai_cli.models.training import TrainingConfig, TrainingMonitor, train_learner

LABELS = (torch.arange(16)[:, None] % torch.tensor([2, 3]) == 0).float()


def create_network():
    return nn.Sequential(nn.Conv2d(3, 2, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()).cuda()


def load_images(indices):
    return torch.randn(len(indices), 3, 8, 8, device="cuda")


def create_stack(training):
    config = MLPConfig([3, 4, 2], 1, [Candidate(0.2, 0.2, 1)], compute_logistic_loss, "relu")
    return Stack([torch.randn(16, 3).cuda()], [LABELS.cuda()], config, training)


def create_fine_tuner(training):
    rows = np.arange(16)
    loss = compute_logistic_loss
    return FineTuner(create_network(), load_images, rows, LABELS.numpy(), loss, training.batch_size, True, False)


@pytest.mark.parametrize("create_learner", [create_stack, create_fine_tuner])
def test_synchronization_count_is_independent_of_step_count(create_learner):
    counts = []
    for batch_size in (16, 2):
        training = TrainingConfig(2, batch_size, 0.01, 0.1)
        with simulate_gpu() as gpu:
            learner = create_learner(training)
            gpu.synchronization_count = 0
            train_learner(learner, training, TrainingMonitor(), "")
        counts.append(gpu.synchronization_count)
    assert counts[0] == counts[1] > 0  # the check for divergence after each epoch


def test_synchronization_count_is_independent_of_the_images_in_a_batch():
    counts = []
    for image_count in (2, 16):
        indices = np.arange(image_count)
        with simulate_gpu() as gpu, torch.no_grad():
            info = FeatureInfo(create_network(), load_images(indices[:1]))
            extractor = FeatureExtractor(info, load_images, list(map(str, indices)), MemoryStore())
            extractor.extract_missing(["output", "map:1"], indices)
            extractor.load_features("map:1", indices)
        counts.append(gpu.synchronization_count)
    assert counts[0] == counts[1] > 0
