import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.backends import NATIVE_BACKENDS, named_backend

settings.register_profile(
    "seeded", max_examples=20, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

SHARED = Path(__file__).resolve().parents[2] / "shared"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", params=NATIVE_BACKENDS)
def backend(request):
    """Each native back end and instruction set in turn."""
    return named_backend(request.param)


@pytest.fixture(scope="session")
def shared():
    """Reference outputs and evaluation text, which lie beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("the reference data in ../shared is absent")
    return SHARED


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["ORBITQUANT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
