"""Checks a small decode step, which is captured and replayed as a model's is."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from orbitquant.formats.layouts import TILE_ROWS
from orbitquant.kernels.attention import Attention, AttentionSchedule
from orbitquant.kernels.backend import Backend
from orbitquant.kernels.candidates import Candidates
from orbitquant.kernels.commit import Commit
from orbitquant.kernels.draw import Draw
from orbitquant.kernels.embed import Embed
from orbitquant.kernels.experts import Blend, ExpertMatmul, Route, Routing
from orbitquant.kernels.graph import record_replay
from orbitquant.kernels.kv_append import KvAppend
from orbitquant.kernels.limits import MAX_BIASES
from orbitquant.kernels.matmul import Activation, ClampedGate, Combine, Matmul
from orbitquant.kernels.matrix import Format
from orbitquant.kernels.op import ROW, Op
from orbitquant.kernels.recurrent import CONVOLUTION_TAPS, STATE_ROWS, Convolve, Delay, Gate, Recur, States
from orbitquant.kernels.rms_quant import Activations, Mixing, Norm, Normalize, RmsQuant
from orbitquant.kernels.scoring import SAMPLER, Scoring, Status, mask_words
from orbitquant.kernels.self_test.inputs import ORACLE, WIDTH, Inputs, differing
from orbitquant.method.rotation import Rotation
from orbitquant.method.weights import GROUP_COLUMNS

_STEPS = 3
_CHOSEN = 2
_HEAD_SIZE = 64
_VOCABULARY = 2560
_POSITIONS = (300, 5)  # Over a BF16 cache, the first row's attention spans two chunks, and the second's spans one.
# Rows and columns. The first needs more than the 48 KB of shared memory that a kernel gets by default, and the
# second has more tiles than any GPU has warps for, so its blocks take a second round.
_LARGE_PRODUCTS = ((2048, 8192), (81920, 64))
_CONVOLUTION_STATE = (CONVOLUTION_TAPS - 1) * WIDTH
_MATRIX_STATE = WIDTH * _HEAD_SIZE


def step_mismatch(backend: Backend, *, graph: bool = True) -> str | None:
    """Replays the step on `backend` and as torch ops on the CPU, and names the results that differ."""
    for count in (1, 2):  # A GEMV quantizes a single row itself, and leaves several to a launch of their own.
        wrong = differing(_Step(backend, count).replay(graph), _Step(ORACLE, count).replay(graph))
        if wrong:
            return f"the {wrong} of {count} row(s) differ from torch's"
    return None


class _Step(Inputs):
    """A small decode step of `count` rows, which uses every op, weight format and cache type."""

    def __init__(self, backend: Backend, count: int) -> None:
        super().__init__(backend)
        self.count = count
        self.rows = self._decode_rows()
        self.residual = self.normal(count, WIDTH)
        self.scoring = self._scoring()
        self.logits = self.normal(count, _VOCABULARY)
        self.large_products = []
        if count == 1:
            self.large_products = [self.normal(count, rows) for rows, _ in _LARGE_PRODUCTS]
        self.mxfp4_outputs = self.normal(count * _CHOSEN, WIDTH)
        self.recurrent_outputs = self.normal(count, WIDTH)
        self.wanted_tiles = torch.zeros(count, self.scoring.tiles, dtype=torch.uint8, device=self.device)

    def _decode_rows(self) -> Tensor:
        rows = ROW.zeros(self.count)
        rows["position"] = _POSITIONS[: self.count]
        rows["sequence"] = range(self.count)
        rows["sampler"] = range(self.count)
        rows["active"] = 1
        return ROW.tensor(rows).to(self.device)

    def _samplers(self) -> Tensor:
        """The first row has a top-k, and so a choice of tiles. A second has a mask instead."""
        samplers = SAMPLER.zeros(self.count)
        samplers["temperature"] = 0.8
        samplers["top_p"] = 0.9
        samplers["repetition_penalty"] = 1.2
        samplers["frequency_penalty"] = 0.5
        samplers["bias_count"] = 9
        samplers["allowed_end"] = _VOCABULARY
        samplers["end_ids"] = -1
        samplers["max_tokens"] = 99
        samplers["status"] = Status.RUNNING
        samplers["top_k"][0] = 4
        samplers["masked"][1:] = 1
        return SAMPLER.tensor(samplers).to(self.device)

    def _scoring(self) -> Scoring:
        """The sampler draws from logits of its own, so that no rounding in the layers can change a token."""
        return Scoring(
            logits=3 * self.normal(self.count, _VOCABULARY),
            rows=self.rows,
            samplers=self._samplers(),
            history=torch.zeros(self.count, _STEPS, dtype=torch.int32, device=self.device),
            masks=self.normal(self.count, mask_words(_VOCABULARY)).view(torch.int32),
            bias_ids=torch.arange(MAX_BIASES, dtype=torch.int32, device=self.device).repeat(self.count, 1),
            bias_values=5 * self.normal(self.count, MAX_BIASES),
        )

    def replay(self, graph: bool) -> dict[str, Tensor]:
        """Runs a few steps, and returns their results by name."""
        ops = list(self.ops())
        state = (self.rows, self.scoring.samplers, self.scoring.history, self.states)
        replay = record_replay(self.backend, ops, graph=graph, state=state)
        for _ in range(_STEPS):
            replay.run()
        results = {
            "chosen tiles": self.wanted_tiles,
            "drawn tokens": self.scoring.history,
            "positions": self.rows,
            "hidden states": self.residual,
            "outputs of MXFP4 experts": self.mxfp4_outputs,
            "recurrent outputs": self.recurrent_outputs,
            "logits": self.logits * self.wanted_tiles.repeat_interleave(TILE_ROWS, dim=1),
        }
        results |= {f"products of {product.shape[1]} rows": product for product in self.large_products}
        return results

    def ops(self) -> Iterator[Op]:
        table = self.matrix(Format.INT8, _VOCABULARY, WIDTH)
        head_input = self.quantize(self.residual, torch.int8)
        yield Embed(self.rows, table, head_input.mixing, self.residual)
        yield Normalize(self.residual, Norm.LAYER, 1e-6, self.normal(WIDTH), self.normal(WIDTH), self.residual)
        yield from self.layer(Format.CODEBOOK4, torch.int8, cache_heads=1)
        sublayer = self.normal(self.count, WIDTH)
        yield Normalize(sublayer, Norm.RMS, 1e-6, self.normal(WIDTH), None, self.residual, accumulate=True)
        yield from self.layer(Format.INT8_GROUPS, torch.bfloat16, cache_heads=2)
        yield from self.layer(Format.CODEBOOK5, torch.int8, cache_heads=2)
        inner = self.normal(self.count, WIDTH)
        yield from self.project(Format.TRELLIS4, self.residual, inner)
        yield from self.project(Format.TRELLIS3, inner, self.residual, combine=Combine.ADD)
        yield from self.layer(Format.BF16, torch.int8, cache_heads=2, schedule=AttentionSchedule.SUBWARP)
        yield from self.experts()
        yield from self.recurrence()
        for out, (rows, columns) in zip(self.large_products, _LARGE_PRODUCTS, strict=False):
            quantized = self.quantize(self.normal(1, columns), torch.int8)
            yield quantized
            yield Matmul(quantized.out, self.matrix(Format.TRELLIS4, rows, columns), out)

        mean_row = torch.zeros(WIDTH, device=self.device)
        drawn = self.rows.new_zeros(self.count)
        yield head_input
        yield Candidates(self.scoring, head_input.out, mean_row, self.wanted_tiles, count=16)
        yield Matmul(head_input.out, table, self.logits, wanted_tiles=self.wanted_tiles)
        yield Draw(self.scoring, drawn, self.wanted_tiles)
        yield Commit(self.scoring, drawn)

    def layer(
        self,
        format: Format,
        cache_type: torch.dtype,
        cache_heads: int,
        schedule: AttentionSchedule = AttentionSchedule.ORDERED,
    ) -> Iterator[Op]:
        """Yields attention and a gated MLP, with weights in one format."""
        capacity = max(_POSITIONS) + _STEPS
        cache = self.paged_cache(cache_type, self.count, cache_heads, capacity, _HEAD_SIZE)
        rope = self.rope(capacity, _HEAD_SIZE)
        qkv = self.normal(self.count, WIDTH + 2 * cache_heads * _HEAD_SIZE)
        queries, attended, inner = self.normal(3, self.count, WIDTH)

        yield from self.project(format, self.residual, qkv)
        yield KvAppend(self.rows, qkv, rope, cache, queries)
        yield Attention(self.rows, queries, cache, rope, _HEAD_SIZE**-0.5, attended, layout=schedule)
        yield from self.project(format, attended, self.residual, combine=Combine.ADD)
        yield from self.project(format, self.residual, inner, gated=True)
        yield from self.project(format, inner, self.residual, combine=Combine.ADD)

    def project(
        self, format: Format, x: Tensor, out: Tensor, *, gated: bool = False, combine: Combine = Combine.STORE
    ) -> Iterator[Op]:
        """Yields the quantization of x, and its product with a random matrix."""
        quantized = self.quantize(x, torch.float32 if format is Format.BF16 else torch.int8)
        yield quantized
        if gated:
            weight = self.matrix(format, 2 * out.shape[1], WIDTH)
            yield Matmul(quantized.out, weight, out, activation=Activation.SILU, gated=True, combine=combine)
        else:
            yield Matmul(quantized.out, self.matrix(format, out.shape[1], WIDTH), out, combine=combine)

    def experts(self) -> Iterator[Op]:
        """Yields a mixture of experts. The router has logits of its own, so that no rounding can change a choice."""
        experts = 4
        routing = Routing.empty(self.count, _CHOSEN, experts, self.device)
        results = self.normal(len(routing.slots), WIDTH)
        yield Route(self.normal(self.count, experts), True, self.normal(experts), routing)
        quantized = self.quantize(self.residual, torch.int8)
        yield quantized
        yield ExpertMatmul(quantized.out, self.matrix(Format.TRELLIS4, experts * WIDTH, WIDTH), routing, results)
        yield Blend(results, routing, self.residual, accumulate=True)
        yield from self.mxfp4_experts(routing)

    def mxfp4_experts(self, routing: Routing) -> Iterator[Op]:
        """Yields the up projection of gpt-oss's experts, with its biases and its clamped gate."""
        quantized = self.quantize(self.residual, torch.int8)
        x = replace(quantized.out, group_scales=self.normal(self.count, WIDTH // GROUP_COLUMNS))
        weight = self.matrix(Format.MXFP4, routing.experts * 2 * WIDTH, WIDTH)
        bias = self.normal(weight.rows) / 2
        yield replace(quantized, out=x)
        yield ExpertMatmul(x, weight, routing, self.mxfp4_outputs, gated=True, bias=bias, clamp=ClampedGate(1.0, 1.702))

    def recurrence(self) -> Iterator[Op]:
        """Yields a gated DeltaNet mixer and a delay, and keeps their states in `self.states`."""
        heads = WIDTH // _HEAD_SIZE
        matrices_end = _CONVOLUTION_STATE + _MATRIX_STATE
        self.states = self.normal(STATE_ROWS, matrices_end + WIDTH)
        places = torch.arange(STATE_ROWS, dtype=torch.int32).flip(0).to(self.device)
        states = States(self.rows, self.states, is_prompt=False, places=places)
        convolution_states = states.columns(0, _CONVOLUTION_STATE)
        matrix_states = states.columns(_CONVOLUTION_STATE, matrices_end)
        x, readout, delayed = self.normal(3, self.count, WIDTH)
        steps, strengths = self.normal(2, self.count, heads)
        yield Convolve(convolution_states, self.residual, self.normal(CONVOLUTION_TAPS, WIDTH), self.normal(WIDTH), x)
        step_bias, rates, skips = self.normal(3, heads).abs()
        yield Recur(matrix_states, x, x, x, steps, strengths, step_bias, rates, skips, _HEAD_SIZE, readout)
        yield Delay(states.columns(matrices_end, matrices_end + WIDTH), x, delayed)
        yield Gate(readout, delayed, silu=False, out=self.recurrent_outputs)

    def quantize(self, x: Tensor, dtype: torch.dtype) -> RmsQuant:
        """An RmsQuant of x. A row wider than the model counts as permuted already, like a down projection's input."""
        width = x.shape[1]
        mixing = Mixing.of(Rotation.draw(width), torch.ones(width), None, self.device)
        if width > WIDTH:
            mixing = mixing.for_permuted_input()
        return RmsQuant(x, Norm.RMS, 1e-6, mixing, Activations.empty(self.count, width, dtype, self.device))
