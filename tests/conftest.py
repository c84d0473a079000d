import os
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from tests.simulated_gpu import simulate_gpu

# No test depends on the network. The hub's client reads this at import, and subprocesses inherit it.
os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(autouse=True)
def simulated_gpu(request):
    """Tests marked `gpu` get a simulated GPU on a machine without one."""
    is_simulated = request.node.get_closest_marker("gpu") and not torch.cuda.is_available()
    with simulate_gpu() if is_simulated else nullcontext():
        yield


@pytest.fixture(scope="session")
def shared():
    if not os.environ.get("XAI_DATA_DIR"):
        pytest.skip("XAI_DATA_DIR does not name the directory of real data")
    return Path(os.environ["XAI_DATA_DIR"]).absolute()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XAI_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XAI_KEY_FILE", str(tmp_path_factory.mktemp("key") / "patient-id.key"))
        yield
