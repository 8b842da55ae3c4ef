"""The back ends that contract tests run on, and the oracle they are held to."""

import pytest
import torch

from orbitquant.kernels.backend import TorchBackend
from orbitquant.kernels.cpu import INSTRUCTION_SETS, CpuBackend, best_instruction_set, supported_instruction_sets

ORACLE = TorchBackend(torch.device("cpu"), torch.float64)
CPU_BACKENDS = list(INSTRUCTION_SETS)
NATIVE_BACKENDS = [*CPU_BACKENDS, "emulator", pytest.param("cuda", marks=pytest.mark.gpu)]


def named_backend(name):
    if name == "emulator":
        from tests.emulator.backend import emulated_backend

        return emulated_backend()
    if name == "cuda":
        from orbitquant.kernels.cuda import CudaBackend

        return CudaBackend(torch.device("cuda", 0))
    # ORBITQUANT_CPU hides the host's higher sets, so that their simulation can be tried too.
    if name not in supported_instruction_sets() or name in CPU_BACKENDS[: CPU_BACKENDS.index(best_instruction_set())]:
        from tests.cpu_targets.backend import SimulatedBackend

        return SimulatedBackend(name)
    return CpuBackend(threads=2, instruction_set=name)


def run(backend, build):
    """`build(backend)` gives ops and the tensors that they write. Returns those tensors, on the CPU."""
    torch.manual_seed(0)
    ops, outputs = build(backend)
    backend.record(ops)()
    return [output.cpu() for output in outputs]


def run_beside_oracle(backend, build):
    """Pairs of (result, expected)."""
    return list(zip(run(backend, build), run(ORACLE, build), strict=True))


def relative_error(result, expected):
    return float((result.double() - expected.double()).norm() / expected.double().norm())
