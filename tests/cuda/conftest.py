import pytest
import torch

from orbitquant.kernels.cuda import CudaBackend, Tuning
from tests.emulator.backend import emulated_backend


@pytest.fixture(scope="session", params=["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def tuned(request):
    """Makes a back end that runs the CUDA kernels, from a Tuning."""
    if request.param == "emulator":
        return emulated_backend
    return lambda tuning: CudaBackend(torch.device("cuda", 0), tuning)


@pytest.fixture(scope="session")
def kernels(tuned):
    return tuned(Tuning())
