"""Checks a build before its first use on a kind of GPU: child processes compare its results with torch's.

A faulty kernel can hang, or destroy its CUDA context. If that happens in a child, the caller can still use torch.
"""

import contextlib
import importlib
import sys
from pathlib import Path

import pynvml  # type: ignore[import-untyped, unused-ignore]
import torch

from orbitquant.errors import one_line
from orbitquant.kernels.cuda import CudaBackend, Fallback
from orbitquant.kernels.extensions import Unavailable, load_extension
from orbitquant.kernels.self_test.checks import Check
from orbitquant.kernels.self_test.verdicts import lacked_memory, remembered_failure
from orbitquant.notes import remembered_sha256

_TRITON_SOURCES = ("triton_gemm.py", "triton_codes.py", "triton_activations.py")


def checked_backend(device: torch.device) -> CudaBackend:
    """Returns a CUDA back end that has passed the self-test, or raises Unavailable if the CUDA kernels fail it.

    If the kernels pass only without overlapping launches or without a graph, or if Triton fails, the back end warns and
    does without that. Call it before anything is put on the GPU: in exclusive compute mode a child needs it to itself.
    """
    overlap_failure = kernel_failure(Check.KERNELS, device)
    graph_failure = _retry(overlap_failure, Check.KERNELS_WITHOUT_OVERLAP, device)
    remaining_failure = _retry(graph_failure, Check.KERNELS_WITHOUT_GRAPH, device)
    if remaining_failure:
        raise Unavailable(remaining_failure)
    grouped_failure = triton_failure(Check.TRITON, device)
    dense_failure = triton_failure(Check.TRITON_WITHOUT_EXPERTS, device) if grouped_failure else None

    backend = CudaBackend(device)
    if overlap_failure:
        backend.fall_back(Fallback.NO_OVERLAP, overlap_failure)
    if graph_failure:
        backend.fall_back(Fallback.NO_GRAPHS, graph_failure)
    if dense_failure:
        backend.fall_back(Fallback.NO_GEMM, dense_failure)
    elif grouped_failure:
        backend.fall_back(Fallback.NO_GROUPED_GEMM, grouped_failure)
    return backend


def _retry(failure: str | None, plainer_check: Check, device: torch.device) -> str | None:
    """Runs the plainer check after a failure that it might avoid, and returns the failure that remains."""
    if failure is None or lacked_memory(failure):
        return failure
    return kernel_failure(plainer_check, device)


def kernel_failure(check: Check, device: torch.device) -> str | None:
    """None if the CUDA kernels pass the check on this GPU, else the cause in one line."""
    try:
        binary = Path(str(load_extension("_cuda").__file__))
    except Unavailable as error:
        return str(error)
    return _check_in_child(check, device, remembered_sha256(binary))


def triton_failure(check: Check, device: torch.device) -> str | None:
    """None if the Triton products pass the check on this GPU, else the cause in one line."""
    try:
        version = importlib.import_module("triton").__version__
    except ImportError as error:
        return f"Triton cannot be imported ({one_line(error)})"
    digests = (remembered_sha256(Path(__file__).parents[1] / name) for name in _TRITON_SOURCES)
    return _check_in_child(check, device, version, *digests)


def _check_in_child(check: Check, device: torch.device, *build: str) -> str | None:
    """Runs the check, unless its verdict is known. `build` identifies the code that is checked."""
    setup = [check, *build, torch.cuda.get_device_name(device), torch.__version__, driver_version()]
    index = torch.cuda.current_device() if device.index is None else device.index
    return remembered_failure(setup, [sys.executable, "-P", "-m", __name__, check, f"cuda:{index}"])


def driver_version() -> str:
    """The version of NVIDIA's driver, or "unknown"."""
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            return str(pynvml.nvmlSystemGetDriverVersion())
        finally:
            pynvml.nvmlShutdown()
    return "unknown"
