"""Checks the Triton products. Their sums are exact, so the tolerance is float32's."""

from itertools import cycle

import torch

from orbitquant.kernels.cuda import CudaBackend
from orbitquant.kernels.experts import ExpertMatmul, Route, Routing
from orbitquant.kernels.matmul import Activation, ClampedGate, Combine, Matmul
from orbitquant.kernels.matrix import Format
from orbitquant.kernels.self_test.inputs import ORACLE, WIDTH, Inputs

_FORMATS = [format for format in Format if format not in (Format.BF16, Format.MXFP4)]
# Each fills one block and part of another.
_ROWS = 150
_COLUMNS = 168
_EXPERT_ROWS = 144  # Of one expert's matrix.
_EXPERTS = 4
_CHOSEN = 2


def gemm_mismatch(backend: CudaBackend) -> str | None:
    """Multiplies many rows by each quantized format, and names the first whose result differs from torch's."""
    for format in _FORMATS:
        for gated in (False, True):
            op = _Products(backend).dense(format, gated)
            expected = _Products(ORACLE).dense(format, gated)
            if not _agrees(backend, op, expected):
                return f"Triton's product with {format.name} weights differs from torch's"
    return None


def grouped_gemm_mismatch(backend: CudaBackend) -> str | None:
    """The same for experts. Each kernel takes a while to compile, so the formats take turns as up and down matrices."""
    for format, gated in [*zip(_FORMATS, cycle((True, False))), (Format.MXFP4, True), (Format.MXFP4, False)]:
        op = _Products(backend).grouped(format, gated)
        expected = _Products(ORACLE).grouped(format, gated)
        if not _agrees(backend, op, expected):
            return f"Triton's grouped product with {format.name} weights differs from torch's"
    return None


def _agrees(backend: CudaBackend, op: Matmul | ExpertMatmul, expected: Matmul | ExpertMatmul) -> bool:
    backend.launch_gemm(op)
    expected.reference()
    return torch.allclose(op.out.cpu(), expected.out, rtol=1e-4, atol=1e-4)


class _Products(Inputs):
    """Makes the products that are checked."""

    def dense(self, format: Format, gated: bool) -> Matmul:
        """A gated product as in an MLP's up projection, or else one that adds to its output."""
        x = self.int8_rows(_ROWS)
        out = self.normal(_ROWS, _COLUMNS)
        if gated:
            return Matmul(x, self.matrix(format, 2 * _COLUMNS, WIDTH), out, activation=Activation.SILU, gated=True)
        return Matmul(x, self.matrix(format, _COLUMNS, WIDTH), out, combine=Combine.ADD)

    def grouped(self, format: Format, gated: bool) -> ExpertMatmul:
        """An up matrix, which is gated and has an input for each row, or a down matrix, with one for each slot.

        Those in MXFP4 have gpt-oss's biases and gate.
        """
        slots = _ROWS * _CHOSEN
        if gated:
            x = self.int8_rows(_ROWS, format)
            out = self.normal(slots, _EXPERT_ROWS // 2)
            activation = Activation.SILU
        else:
            x = self.int8_rows(slots, format)
            out = self.normal(slots, _EXPERT_ROWS)
            activation = Activation.NONE
        weight = self.matrix(format, _EXPERTS * _EXPERT_ROWS, WIDTH)
        if format is not Format.MXFP4:
            return ExpertMatmul(x, weight, self._routing(), out, activation, gated)
        clamp = ClampedGate(limit=1.0, alpha=1.702) if gated else None
        return ExpertMatmul(x, weight, self._routing(), out, gated=gated, bias=self.normal(weight.rows), clamp=clamp)

    def _routing(self) -> Routing:
        logits = torch.randn(_ROWS, _EXPERTS, generator=self.generator)
        logits[:, 1] = -torch.inf  # An expert without slots has no group.
        routing = Routing.empty(_ROWS, _CHOSEN, _EXPERTS, logits.device)
        Route(logits, True, torch.ones(_EXPERTS), routing).reference()
        tables = (routing.choices, routing.weights, routing.slots, routing.groups)
        choices, weights, slots, groups = (table.to(self.device) for table in tables)
        return Routing(choices, weights, slots, groups, _EXPERTS)
