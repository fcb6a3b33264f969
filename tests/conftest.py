import os

import hypothesis
import pytest
import torch

import wootz
from wootz.ranks.partition import reserve_queues

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(hypothesis.HealthCheck),
    phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
)
hypothesis.settings.register_profile("brief", hypothesis.settings.get_profile("seeded"), max_examples=8)

TENSOR_CORES = ["wgmma", "tcgen05", "block_scaled_mma"]

# The card as it is, and as the poorest cards with and without the copy engine would be.
TARGETS = {
    "cpu": {},
    "cuda": {},
    "cuda_small": {"disable": [*TENSOR_CORES, "clusters"], "max_shared_memory": 99 * 1024, "max_sms": 20},
    "cuda_ampere": {"disable": [*TENSOR_CORES, "clusters", "bulk_copy", "pdl"], "max_shared_memory": 99 * 1024},
}


def pytest_addoption(parser):
    parser.addoption(
        "--gpu-only", action="store_true", help="run only the tests that use the GPU, and fail without one"
    )
    parser.addoption("--brief", action="store_true", help="take fewer examples and tile shapes, as sanitizers need")


def pytest_configure(config):
    os.environ["WOOTZ_CACHE"] = os.devnull  # Whatever the user has checked or tuned stays out of the tests.
    os.environ["USE_HUB_KERNELS"] = "0"  # On a GPU, transformers would download some in place of its own code.
    reserve_queues()
    hypothesis.settings.load_profile("brief" if config.getoption("--brief") else "seeded")


def pytest_collection_modifyitems(config, items):
    def on_gpu(item):
        return "gpu" in item.fixturenames or ("device" in item.fixturenames and item.callspec.params["device"] != "cpu")

    if has_gpu() and not config.getoption("--gpu-only"):
        return
    if not has_gpu() and config.getoption("--gpu-only"):
        raise pytest.UsageError("--gpu-only needs a GPU that this build has kernels for")
    config.hook.pytest_deselected(items=[item for item in items if on_gpu(item) != has_gpu()])
    items[:] = [item for item in items if on_gpu(item) == has_gpu()]


def has_gpu():
    return wootz.runtime.resolve_device().type == "cuda"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=TARGETS)
def device(request):
    """Runs a test on each target, where new tensors go by default."""
    device = torch.device(request.param.partition("_")[0])
    with wootz.settings(**TARGETS[request.param]), device:
        yield device


@pytest.fixture
def records(tmp_path):
    """A folder for this test's records."""
    with pytest.MonkeyPatch.context() as patch, wootz.settings():  # Entering and leaving renews the contexts.
        patch.setenv("WOOTZ_CACHE", str(tmp_path / "records"))
        yield tmp_path / "records"


@pytest.fixture
def gpu():
    with torch.device("cuda") as device:
        yield device
