"""The simulated GPU refuses what torch refuses on a real one."""

import numpy as np
import pytest
import torch

from tests.simulated_gpu import simulate_gpu


@pytest.mark.parametrize(
    "use_tensor",
    [
        lambda x: x + torch.ones(3),
        lambda x: x + torch.ones(3, device="cuda:1"),
        lambda x: torch.stack([x.sum(), torch.tensor(1.0)]),
        lambda x: torch.ones(3)[x > 0],
        lambda x: torch.nn.Linear(3, 1)(x),
        lambda x: np.asarray(x.detach() * 2),
        lambda x: x.long() @ x.long(),
        lambda x: torch.rand(3, device=x.device, generator=torch.Generator()),
        lambda x: torch.autograd.grad(x.requires_grad_().square().sum(), x)[0].numpy(),
    ],
)
def test_a_wrong_device_is_refused(use_tensor):
    with simulate_gpu(), pytest.raises((RuntimeError, TypeError), match=r"same device|cuda|CUDA"):
        use_tensor(torch.ones(3).cuda())


def test_scalars_and_indices_may_stay_on_the_cpu():
    with simulate_gpu() as gpu:
        x = torch.nn.Linear(3, 3).cuda()(torch.ones(3, device="cuda"))
        count = gpu.synchronization_count
        y = (x * torch.tensor(2.0))[torch.tensor([0, 2])]
        assert y.device == torch.device("cuda:0") and y.cpu().is_cpu
        assert gpu.synchronization_count == count + 2
