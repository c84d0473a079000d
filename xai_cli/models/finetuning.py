"""Fine-tuning of an entire image network, with augmentation."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from xai_cli.models.losses import Loss, encode_targets
from xai_cli.tensors import run_in_batches
from xai_cli.tracing.outputs import make_logit_function

_MAX_ROTATION = 0.17  # radians
_MAX_ZOOM = 0.1
_MAX_SHIFT = 0.1  # of half the image's side
_MAX_INTENSITY_CHANGE = 0.15


class FineTuner:
    """A learner for `train_learner`. The model stays in evaluation mode: small batches would bias batch norm.

    Args:
        load_images: Returns the inputs (images, channels, height, width) for row indices, on the model's device.
        rows: The indices of the training images.
        labels: (all images, labels), with NaN for unknown.
    """

    def __init__(
        self,
        model: nn.Module,
        load_images: Callable[[np.ndarray], Tensor],
        rows: np.ndarray,
        labels: np.ndarray,
        loss: Loss,
        batch_size: int,
        augment: bool,
        use_bfloat16: bool,
    ) -> None:
        self.model = model.requires_grad_(True)
        self.load_images = load_images
        self.rows = rows
        self.targets = encode_targets(torch.from_numpy(labels[rows]))
        self.loss = loss
        self.augment = augment
        self.use_bfloat16 = use_bfloat16
        self.weights: list[Tensor] = [parameter for parameter in model.parameters() if parameter.ndim > 1]
        self.biases: list[Tensor] = [parameter for parameter in model.parameters() if parameter.ndim <= 1]
        self.steps_per_epoch = math.ceil(len(rows) / batch_size)
        self.micro_batch_size = batch_size
        self.compute_logits = make_logit_function(model, load_images(rows[:1]))

    def iterate_steps(self, generator: torch.Generator, progress: float) -> Iterator[Tensor]:
        """Run one epoch. For each batch, write the gradients to `.grad` and yield the loss, (1,)."""
        for batch in torch.randperm(len(self.rows), generator=generator).tensor_split(self.steps_per_epoch):
            images = self.load_images(self.rows[batch.numpy()])
            targets = self.targets[batch].to(images, non_blocking=True)
            yield self._backpropagate_batch(augment_images(images, generator) if self.augment else images, targets)

    def _backpropagate_batch(self, images: Tensor, targets: Tensor) -> Tensor:
        def accumulate_gradients(rows: slice) -> Tensor:
            # CUDA's fused attention kernels add their gradients in an order that differs between runs.
            attention = sdpa_kernel(SDPBackend.MATH) if images.is_cuda else nullcontext()
            with torch.enable_grad(), attention, torch.autocast(images.device.type, torch.bfloat16, self.use_bfloat16):
                outputs = self.compute_logits(images[rows]).float()
            loss, gradient = self.loss(outputs.detach()[None], targets[None, rows])
            outputs.backward(gradient[0] * len(outputs) / len(images))
            return loss * len(outputs) / len(images)

        def try_step(first_rows: slice) -> Tensor:
            # Memory can run out during a backward pass, so a retry with smaller micro-batches restarts the step.
            self.model.zero_grad()
            size = first_rows.stop
            if size < len(images):
                self.micro_batch_size = size
            losses = [accumulate_gradients(slice(start, start + size)) for start in range(0, len(images), size)]
            return torch.stack(losses).sum(0)

        return next(run_in_batches(try_step, len(images), self.micro_batch_size))


def augment_images(images: Tensor, generator: torch.Generator) -> Tensor:
    """Apply small random rotations, zooms, shifts and intensity changes. Bodies are asymmetric: nothing is flipped."""
    draws = (2 * torch.rand(6, len(images), generator=generator) - 1).to(images, non_blocking=True)
    rotation, zoom, shift_x, shift_y, contrast, brightness = draws
    cosine = (1 + _MAX_ZOOM * zoom) * (_MAX_ROTATION * rotation).cos()
    sine = (1 + _MAX_ZOOM * zoom) * (_MAX_ROTATION * rotation).sin()
    matrix = torch.stack([cosine, -sine, _MAX_SHIFT * shift_x, sine, cosine, _MAX_SHIFT * shift_y], 1).view(-1, 2, 3)
    grid = functional.affine_grid(matrix, list(images.shape), align_corners=False)
    warped = functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
    gain = 1 + _MAX_INTENSITY_CHANGE * contrast.view(-1, 1, 1, 1)
    adjusted = warped * gain + _MAX_INTENSITY_CHANGE * brightness.view(-1, 1, 1, 1)
    return adjusted.contiguous(memory_format=torch.channels_last)
