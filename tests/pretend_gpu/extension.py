"""Stands in for orbitquant._cuda and for the Triton launch.

The real CUDA planner plans every program, so its refusals and its counts of launches hold. The CPU kernels then do the
work, which is hundreds of times quicker than the emulator. The emulator takes only what is traced.
"""

import dataclasses
import weakref
from functools import cache

import torch

from orbitquant.formats.layouts import CPU_LAYOUT
from orbitquant.kernels.cpu import CpuBackend
from orbitquant.kernels.matrix import Format, Matrix
from orbitquant.kernels.op import Op
from tests.pretend_gpu import DeviceFault, graphs
from tests.pretend_gpu.tensors import on_gpu, storage_of

_host = cache(lambda: CpuBackend(threads=1))


def _emulator():
    from tests.emulator.backend import emulator

    return emulator()


def __getattr__(name):
    if name in ("source_hash", "gemv_team_size", "__file__"):
        return getattr(_emulator().module, name)
    raise AttributeError(name)


def require_usable_device():
    pass


def _device_storages(value, path):
    """Of every tensor in an op. One on the host would be a wild pointer to a kernel."""
    if isinstance(value, torch.Tensor):
        if not on_gpu(value):
            raise DeviceFault(f"{path} lies on the host")
        yield storage_of(value)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _device_storages(getattr(value, field.name), f"{path}.{field.name}")
    elif isinstance(value, Op):
        for name, attribute in vars(value).items():
            if not name.startswith("_"):  # Kernels read only the public ones.
                yield from _device_storages(attribute, f"{path}.{name}")


def _in_cpu_layout(matrix):
    def retiled(tiles):
        return CPU_LAYOUT.tile(matrix.layout.untile(tiles)).contiguous().flatten(1)

    if matrix.format is Format.CODEBOOK5:
        data = CPU_LAYOUT.join_signs(*map(retiled, matrix.layout.split_signs(matrix.data)))
    elif matrix.format is Format.TRELLIS3:
        data = CPU_LAYOUT.squeeze(retiled(matrix.layout.unsqueeze(matrix.data)))
    else:
        data = retiled(matrix.data)
    return dataclasses.replace(matrix, data=data, layout=CPU_LAYOUT)


def _on_cpu_kernels(ops):
    """A call that runs the ops, with their matrices in the CPU's layout."""
    converted = {}

    def convert(matrix):
        if matrix not in converted:
            converted[matrix] = _in_cpu_layout(matrix)
        return converted[matrix]

    def for_cpu(op):
        matrices = {name: convert(value) for name, value in vars(op).items() if isinstance(value, Matrix)}
        return dataclasses.replace(op, **matrices) if matrices else op

    with torch._C.DisableTorchFunction():
        run, _ = _host().record_native([for_cpu(op) for op in ops])
    copies = [matrix.data for matrix in converted.values()]
    return lambda: (run(), copies)  # Only the copies are kept alive: the rest is the caller's duty, as on a GPU.


class Program:
    def __init__(self, ops, tuning):
        self._buffers = [weakref.ref(storage) for op in ops for storage in _device_storages(op, type(op).__name__)]
        self._planned = _emulator().module.Program(ops, tuning)
        self._run_on_cpu = _on_cpu_kernels(ops)

    def __getattr__(self, name):
        return getattr(self._planned, name)

    def run(self, scratch, stream, trace=0):
        def work():
            from tests.emulator.backend import Order

            if any(buffer() is None for buffer in self._buffers):
                raise DeviceFault("a kernel was given a buffer that has since been freed")
            if not trace:
                self._run_on_cpu()
            else:
                self._planned.run(scratch, 0, trace)
                _emulator().synchronize(Order.FORWARD)

        graphs.launch(work, stream)


def launch_gemm(backend, op):
    list(_device_storages(op, type(op).__name__))
    graphs.launch(_on_cpu_kernels([op]), graphs.current_stream().cuda_stream)
