"""Checks the CUDA kernels that the small step leaves out: a prompt's, a wide row's, the streams', and quantizing's."""

from collections.abc import Iterator

import torch
from torch import Tensor

from orbitquant.kernels.backend import Backend
from orbitquant.kernels.experts import Route, Routing
from orbitquant.kernels.feedback_rounding import FeedbackRounding
from orbitquant.kernels.matmul import Matmul
from orbitquant.kernels.matrix import Format
from orbitquant.kernels.op import Op
from orbitquant.kernels.recurrent import CONVOLUTION_TAPS, Convolve, Recur, States
from orbitquant.kernels.rms_quant import Activations, Mixing, Norm, Normalize, RmsQuant
from orbitquant.kernels.self_test.attention import attention_ops
from orbitquant.kernels.self_test.inputs import ORACLE, WIDTH, Inputs, differing
from orbitquant.kernels.self_test.streams import stream_ops
from orbitquant.kernels.trellis_search import chain_order
from orbitquant.method.codebook import Codebook
from orbitquant.method.rotation import Rotation
from orbitquant.method.trellis import TRELLISES
from orbitquant.method.weights import Basis

_ROWS = 43  # Routing and the convolution take several blocks for these, and end in one that is not full.
_HEAD_SIZE = 128
_WIDE_ROW = 17408  # Too wide for shared memory.


def prompt_mismatch(backend: Backend) -> str | None:
    """Runs the ops on `backend` and as torch ops on the CPU, and names the results that differ."""
    wrong = differing(_Prompt(backend).run(), _Prompt(ORACLE).run())
    return f"the {wrong} of a prompt differ from torch's" if wrong else None


class _Prompt(Inputs):
    """Each part has inputs of its own, and names its outputs in `results`."""

    def run(self) -> dict[str, Tensor]:
        self.results: dict[str, Tensor] = {}
        ops = [*self.routing(), *self.recurrence(), *self.wide_rows(), *self.error_feedback()]
        self.backend.record([*ops, *attention_ops(self, self.results), *stream_ops(self, self.results)])()
        return self.results

    def routing(self) -> Iterator[Op]:
        """The choices are made from logits of their own, so that no rounding can change one."""
        experts = 72
        x = Activations(self.normal(_ROWS, WIDTH), self.normal(_ROWS), WIDTH)
        logits = self.normal(_ROWS, experts)
        routing = Routing.empty(_ROWS, 4, experts, self.device)
        self.results["router logits"] = logits
        self.results["sorted slots"] = routing.slots
        self.results["expert groups"] = routing.groups
        yield Matmul(x, self.matrix(Format.BF16, experts, WIDTH), logits, batch_invariant=True)
        yield Route(self.normal(_ROWS, experts), False, self.normal(experts), routing)

    def recurrence(self) -> Iterator[Op]:
        heads = WIDTH // _HEAD_SIZE
        rows = self.prompt_rows(5, _ROWS)
        earlier = States(rows, self.normal(1, (CONVOLUTION_TAPS - 1) * WIDTH), is_prompt=True)
        x, convolved = self.normal(2, _ROWS, WIDTH)
        self.results["convolution states"] = earlier.table
        yield Convolve(earlier, x, self.normal(CONVOLUTION_TAPS, WIDTH), self.normal(WIDTH), convolved)

        for name, strengths in (("Mamba-2", None), ("delta rule", self.normal(_ROWS, heads))):
            matrices = States(rows, self.normal(1, WIDTH * _HEAD_SIZE), is_prompt=True)
            queries, keys, out = self.normal(3, _ROWS, WIDTH)
            steps = self.normal(_ROWS, heads)
            step_bias, rates, skips = self.normal(3, heads).abs()
            by_heads = out.view(-1, _HEAD_SIZE)
            self.results[f"{name} outputs"] = out
            self.results[f"{name} states"] = matrices.table
            yield Recur(matrices, queries, keys, convolved, steps, strengths, step_bias, rates, skips, _HEAD_SIZE, out)
            yield Normalize(by_heads, Norm.RMS, 1e-6, self.normal(_HEAD_SIZE), None, by_heads)

    def wide_rows(self) -> Iterator[Op]:
        mixing = Mixing.of(Rotation.draw(_WIDE_ROW), torch.ones(_WIDE_ROW), None, self.device)
        quantized = Activations.empty(2, _WIDE_ROW, torch.int8, self.device)
        out = self.normal(2, 16)
        self.results["wide rows"] = out
        yield RmsQuant(self.normal(2, _WIDE_ROW), Norm.RMS, 1e-6, mixing, quantized)
        yield Matmul(quantized, self.matrix(Format.INT8, 16, _WIDE_ROW), out)

    def error_feedback(self) -> Iterator[Op]:
        """A weight on a boundary may change the rest of its row. With this many rows, that is within the tolerance."""
        group = WIDTH // 2
        sequence = torch.cat([chain_order(group), chain_order(group) + group]).int().to(self.device)
        factor = self.normal(group, group).tril(-1) / 16 + torch.eye(group, device=self.device)
        basis = Basis(Rotation.draw(WIDTH))
        for name, codebook in (("a codebook", Codebook.solve(WIDTH)), ("a trellis", TRELLISES[4])):
            weights = self.normal(64, WIDTH)
            self.results[f"weights rounded to {name}"] = weights
            yield FeedbackRounding(weights, basis, codebook, sequence, factor.repeat(2, 1), (1.0, 1.1))
