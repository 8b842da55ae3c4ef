"""Two ways to run the Triton product without a GPU: interpreted, and compiled but never launched."""

import importlib.util
import re
import sys
from functools import cache
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

from orbitquant.kernels import triton_activations, triton_codes, triton_gemm
from orbitquant.kernels.cuda import Tuning
from tests.emulator.backend import EmulatedBackend, Order


def permute_bytes(low, high, selector):
    sources, result = high.astype(np.uint64) << 32 | low, 0
    for i in range(4):
        byte = sources >> 8 * (selector >> 4 * i & 7) & 0xFF
        result = result | np.where(selector >> 4 * i & 8, (byte >> 7) * 0xFF, byte) << 8 * i
    return result.astype(np.uint32)


def flushed(values):
    return np.where(np.abs(values) < np.finfo(np.float32).tiny, np.copysign(np.float32(0), values), values)


INSTRUCTIONS = {
    "add": np.add,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "prmt": permute_bytes,
}


def run_inline_ptx(builder, ptx, constraints, operands, results, is_pure, pack):
    """The interpreter has no inline assembly. As in the compiler, each operand's `pack` elements fill whole registers."""
    if ptx == triton_gemm.FLUSHING_ADD_PTX.value:
        total = flushed(flushed(operands[0].data) + flushed(operands[1].data))
        return SimpleNamespace(get_result=lambda index: interpreter.TensorHandle(total, triton.language.float32))
    shape = operands[0].data.shape
    words = [np.ascontiguousarray(operand.data).reshape(-1, pack).view(np.uint32) for operand in operands]
    inputs = [register for operand in words for register in operand.T]
    assert constraints.split(",") == ["=r"] * len(results) + ["r"] * len(inputs)
    registers = {f"${index}": value for index, value in enumerate(inputs, len(results))}
    for name, arguments in re.findall(r"^ *(\w+)\.[bs]32 (.*);", ptx, re.MULTILINE):
        target, *sources = arguments.split(", ")
        values = (np.uint32(int(source, 0)) if source[0].isdigit() else registers[source] for source in sources)
        registers[target] = INSTRUCTIONS[name](*values)
    outputs = [registers[f"${index}"].view(np.int8).reshape(shape) for index in range(len(results))]
    return SimpleNamespace(get_result=lambda index: interpreter.TensorHandle(outputs[index], triton.language.int8))


def interpreted_max(values, axis):
    """Triton's own `max` was made for the compiler when Triton was imported."""
    return triton.language.reduce(values, axis, triton.language.standard._elementwise_max)


def _interpreted_copy(original):
    spec = importlib.util.spec_from_file_location(f"interpreted_{original.__name__}", original.__file__)
    module = importlib.util.module_from_spec(spec)
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = True
        spec.loader.exec_module(module)
    return module


@cache
def interpreted_module():
    """A second copy, because `triton.jit` chooses between compiler and interpreter at import."""
    with pytest.MonkeyPatch.context() as patch:
        for helpers in (triton_activations, triton_codes):
            patch.setitem(sys.modules, helpers.__name__, _interpreted_copy(helpers))
        return _interpreted_copy(triton_gemm)


class InterpretedBackend(EmulatedBackend):
    def __init__(self):
        super().__init__(Tuning(), Order.FORWARD)

    def launch_gemm(self, op):
        with (
            mock.patch.object(interpreter.InterpreterBuilder, "create_inline_asm", run_inline_ptx),
            mock.patch.object(triton.language, "max", interpreted_max),
        ):
            interpreted_module().launch(op, self.team_size(op))


def compile_for(architecture, op):
    """The kernel that a launch on such a GPU would use, found the way a launch finds it."""
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{architecture}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    with mock.patch.object(triton.runtime.driver, "_active", driver):
        return triton_gemm.gemm.warmup(grid=(1,), **triton_gemm.arguments(op, 1), **triton_gemm.OPTIONS)
