"""The part of a layer that mixes tokens: attention over a cache, or a recurrence over a state."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from orbitquant.kernels.attention import Attention, AttentionSchedule, PromptAttention
from orbitquant.kernels.cache import Cache
from orbitquant.kernels.kv_append import KvAppend
from orbitquant.kernels.op import ROW, Op
from orbitquant.kernels.recurrent import CONVOLUTION_TAPS, Convolve, Gate, Recur, States
from orbitquant.kernels.rms_quant import Norm, Normalize
from orbitquant.runtime.families.layer_specs import AttentionSpec, NormSpec, RecurrenceSpec
from orbitquant.runtime.network.balance import balancing_factors
from orbitquant.runtime.network.convolution import Convolution
from orbitquant.runtime.network.indexer import Indexer
from orbitquant.runtime.network.positions import PositionTables
from orbitquant.runtime.network.projection import LoadedNorm, Loader
from orbitquant.runtime.network.workspace import Workspace

# Takes the buffers qkv [rows, projected width] and out [rows, mixed width], and returns the ops that fill out from qkv.
MixTokens = Callable[[Tensor, Tensor, Workspace], Iterable[Op]]


@dataclass(frozen=True, eq=False)
class PromptSpan:
    """Where the rows of a prefill lie: consecutive positions of one sequence."""

    sequence: int
    first_position: int
    rope_offset: int = 0
    # In a prompt with images, each row's rotary positions, int64 [rows, 3]. RoPE's table then has a row for each of the
    # chunk's, so `rope_offset` must be the negated first position.
    rotary_positions: Tensor | None = None
    last_keys: Tensor | None = None  # int32 [rows]: the last position of each row's image, or else its own.

    def rows(self, tokens: Sequence[int]) -> Tensor:
        """A ROW record for each token, on the CPU."""
        rows = ROW.zeros(len(tokens))
        rows["token"] = tokens
        rows["position"] = self.first_position + np.arange(len(tokens))
        rows["sequence"] = self.sequence
        rows["rope_offset"] = self.rope_offset
        rows["active"] = 1
        return ROW.tensor(rows)


@dataclass(frozen=True)
class _QueryKeyNorms:
    """The weights of the norms on queries and keys, each repeated to [heads * head_size]."""

    query: Tensor | None
    key: Tensor | None


def _times_factors(query_norm: Tensor, factors: Tensor) -> Tensor:
    """Multiplies each query head's weights by the factors [cache heads, 1, head_size] of the cache head that it reads."""
    return (query_norm.view(len(factors), -1, factors.shape[-1]) * factors).flatten()


class AttentionMixer:
    """A layer's attention between its projections: Q/K norms, RoPE, the cache append and the attention itself."""

    def __init__(self, spec: AttentionSpec, loader: Loader, tables: PositionTables, qkv_bias: Tensor | None) -> None:
        """It may take the keys' part out of `qkv_bias`, and leave zeros there."""
        self.spec = spec
        self.rope = tables.rope(spec.rope)
        self._rope_axes = torch.tensor(spec.rope.axes, dtype=torch.int64, device=self.rope.table.device)
        self._query_scales = tables.query_scales(*spec.query_growth) if spec.query_growth else None

        query_norm = self._norm_weights(spec.query_norm, spec.heads, loader)
        key_norm = self._norm_weights(spec.key_norm, spec.kv_heads, loader)
        self._norms = _QueryKeyNorms(query_norm, key_norm)
        self._int8_norms = self._norms
        self._key_divisors: Tensor | None = None  # By which its keys are smaller in an INT8 cache.
        # A shared cache serves layers with different query norms, so its keys stay as they are.
        if query_norm is not None and key_norm is not None and spec.shared_cache is None:
            self._key_divisors = balancing_factors(query_norm, key_norm, spec.head_size, self.rope.pairs)
            int8_key_norm = key_norm / self._key_divisors.flatten()
            self._int8_norms = _QueryKeyNorms(_times_factors(query_norm, self._key_divisors), int8_key_norm)

        self._sinks = loader.vector(spec.sinks) if spec.sinks else None
        self._indexer = Indexer(spec.indexer, loader, self.rope.pairs) if spec.indexer else None

        # Attention adds the key bias itself, to keep it out of the cache, unless a key norm has to come after it.
        # It drops what RoPE does not turn, since that shifts all scores alike. But it would not shift a sink.
        self._key_bias = None
        shift_matters = spec.sinks is not None and 2 * self.rope.pairs < spec.head_size
        if qkv_bias is not None and spec.query_norm is None and not shift_matters:
            keys_begin = spec.heads * spec.head_size
            key_part = qkv_bias[keys_begin : keys_begin + spec.kv_heads * spec.head_size]
            # Without RoPE, a key bias adds the same amount to all of a query's scores, which softmax ignores.
            # One of zeros would only cost time.
            if self.rope.pairs and key_part.any():
                self._key_bias = key_part.clone()
            key_part.zero_()

    def read_keys_of(self, writer: "AttentionMixer") -> None:
        """Suits the queries of a layer without keys to those that another model's layer caches."""
        if writer._key_divisors is not None and self._norms.query is not None:
            self._int8_norms = _QueryKeyNorms(_times_factors(self._norms.query, writer._key_divisors), None)

    def _norm_weights(self, norm: NormSpec | None, heads: int, loader: Loader) -> Tensor | None:
        if norm is None:
            return None
        return LoadedNorm(norm, loader).weight.repeat(heads * self.spec.head_size // norm.width)

    def empty_cache(self, pages: int, page_size: int, dtype: torch.dtype) -> Cache:
        """Allocates a cache for this layer's heads, without a page table."""
        cache = Cache.empty((pages, self.spec.kv_heads, page_size, self.spec.head_size), dtype, self.rope.table.device)
        if self._indexer is None:
            return cache
        return replace(cache, index=self._indexer.empty_cache(pages, page_size, self.rope, dtype))

    def ops(
        self,
        rows: Tensor,
        cache: Cache,
        mode: AttentionSchedule | PromptSpan,
        qkv: Tensor,
        out: Tensor,
        work: Workspace,
    ) -> Iterator[Op]:
        """Yields the ops that cache the rows' keys and values, and attend into out [rows, heads * head_size].

        `qkv` is [rows, queries | keys | values], after any gates and before any indexer's columns. `mode` is the
        schedule of a decode step, or the span of a prefill chunk.
        """
        width = out.shape[1]
        queries = work.floats("queries", width)
        append = self.append(rows, qkv[:, self.spec.gate_width :], cache, queries, mode)
        yield append
        chosen = None
        if self._indexer:
            prompt_end = mode.first_position + len(rows) if isinstance(mode, PromptSpan) else None
            choice = self._indexer.choose(rows, qkv, append.rope, cache, queries, prompt_end, work)
            chosen = choice.chosen
            yield self._indexer.append(rows, qkv, append.rope, cache)
            yield choice
        attended = work.floats("ungated", width) if self.spec.gated else out
        yield self._attend(rows, queries, cache, mode, chosen, attended)
        if self.spec.gated:
            yield Gate(attended, gates=qkv[:, : self.spec.gate_width], silu=False, out=out)

    def caching_ops(
        self, rows: Tensor, cache: Cache, chunk: PromptSpan | None, qkv: Tensor, work: Workspace
    ) -> Iterator[Op]:
        """Yields just the ops that fill the cache. Of `qkv`, only the columns from `first_key_column` on matter."""
        queries = work.floats("queries", self.spec.heads * self.spec.head_size)
        append = self.append(rows, qkv[:, self.spec.gate_width :], cache, queries, chunk)
        yield append
        if self._indexer:
            yield self._indexer.append(rows, qkv, append.rope, cache)

    @property
    def first_key_column(self) -> int:
        return self.spec.gate_width + self.spec.heads * self.spec.head_size

    def append(
        self,
        rows: Tensor,
        qkv: Tensor,
        cache: Cache,
        queries: Tensor,
        mode: AttentionSchedule | PromptSpan | None = None,
    ) -> KvAppend:
        """The op that applies the norms and RoPE to `qkv`, fills `queries`, and caches the keys and values."""
        spec = self.spec
        if self._indexer:
            qkv = qkv[:, : -self._indexer.width]
        norms = self._int8_norms if cache.is_int8 else self._norms
        rope = self.rope
        if isinstance(mode, PromptSpan) and mode.rotary_positions is not None:
            rope = rope.on_axes(mode.rotary_positions, self._rope_axes)
        return KvAppend(
            rows,
            qkv,
            rope,
            cache,
            queries,
            query_norm=norms.query,
            key_norm=norms.key,
            norm_across_heads=spec.query_norm is not None and spec.query_norm.width > spec.head_size,
            norm_values=spec.norm_values,
            keys_as_values=spec.keys_as_values,
            eps=spec.query_norm.eps if spec.query_norm else 0.0,
            query_scales=self._query_scales,
        )

    def _attend(
        self,
        rows: Tensor,
        queries: Tensor,
        cache: Cache,
        mode: AttentionSchedule | PromptSpan,
        chosen: Tensor | None,
        out: Tensor,
    ) -> Attention:
        arguments = (rows, queries, cache, self.rope, self.spec.scale, out, self.spec.window, self._key_bias)
        if isinstance(mode, PromptSpan):
            return PromptAttention(
                *arguments,
                last_keys=mode.last_keys if self.spec.two_way_spans else None,
                sinks=self._sinks,
                chosen=chosen,
                sequence=mode.sequence,
                first_position=mode.first_position,
                rope_offset=mode.rope_offset,
            )
        return Attention(*arguments, layout=mode, first_key=self.spec.first_key, sinks=self._sinks, chosen=chosen)


class RecurrentMixer:
    """A Mamba-2 or gated DeltaNet layer between its projections: a convolution, the recurrence and a gated norm.

    A sequence's state is `state_size` floats: the convolution's latest inputs, and then a matrix for each head.
    """

    def __init__(self, spec: RecurrenceSpec, loader: Loader) -> None:
        def vector(name: str) -> Tensor:
            return loader.vector(f"{spec.name}.{name}")

        self.spec = spec
        self._norm = LoadedNorm(spec.norm, loader)
        # The kernels take a fixed number of taps, so a shorter convolution gets zeros for its oldest inputs.
        self._taps = pad(vector("conv1d.weight")[:, 0], (CONVOLUTION_TAPS - spec.taps, 0)).T.contiguous()
        self._bias = vector("conv1d.bias") if spec.convolution_bias else self._taps.new_zeros(spec.channels)
        self._step_bias = vector("dt_bias")
        self._rates = vector("A_log").double().exp().float()  # In float32, the last bit would depend on the CPU.
        self._skips = torch.zeros_like(self._rates) if spec.delta_rule else vector("D")
        self._convolution_state_size = (CONVOLUTION_TAPS - 1) * spec.channels
        self.state_size = self._convolution_state_size + spec.heads * spec.value_size * spec.key_size

    def ops(self, states: States, qkv: Tensor, out: Tensor, work: Workspace) -> Iterator[Op]:
        """Yields the ops that advance the states, of `state_size` floats, and read them into out [rows, value width]."""
        spec = self.spec
        convolution_states = states.columns(0, self._convolution_state_size)
        matrix_states = states.columns(self._convolution_state_size, self.state_size)
        value_width = out.shape[1]
        key_width = spec.key_heads * spec.key_size
        convolved = work.floats("convolved", spec.channels)
        readout = work.floats("readout", value_width)

        if spec.delta_rule:
            inputs, gates, strengths, steps = _split_columns(qkv, spec.channels, value_width, spec.heads, spec.heads)
            queries, keys, values = _split_columns(convolved, key_width, key_width, value_width)
        else:
            gates, inputs, steps = _split_columns(qkv, value_width, spec.channels, spec.heads)
            values, keys, queries = _split_columns(convolved, value_width, key_width, key_width)
            strengths = None
        yield Convolve(convolution_states, inputs, self._taps, self._bias, convolved)
        yield Recur(
            matrix_states,
            queries,
            keys,
            values,
            steps,
            strengths,
            step_bias=self._step_bias,
            rates=self._rates,
            skips=self._skips,
            key_size=spec.key_size,
            out=readout,
        )
        yield from self._gated_norm(readout, gates, work.floats("ungated", value_width), out)

    def _gated_norm(self, x: Tensor, gates: Tensor, scratch: Tensor, out: Tensor) -> Iterator[Op]:
        """The delta rule normalizes each head and then gates. Mamba-2 gates, and then normalizes each group of heads."""
        spec = self.spec
        if spec.delta_rule:
            yield self._norm.op(x.view(-1, spec.value_size), scratch.view(-1, spec.value_size))
            yield Gate(scratch, gates, silu=spec.silu_gate, out=out)
            return
        yield Gate(x, gates, silu=True, out=scratch)
        group_width = out.shape[1] // spec.key_heads
        for begin in range(0, out.shape[1], group_width):
            group = slice(begin, begin + group_width)
            yield Normalize(scratch[:, group], Norm.RMS, spec.norm.eps, self._norm.weight[group], None, out[:, group])


def _split_columns(table: Tensor, *widths: int) -> list[Tensor]:
    """Views of consecutive ranges of columns. Autograd would not let a later op fill the views that `split` gives."""
    return [table[:, end - width : end] for width, end in zip(widths, accumulate(widths), strict=True)]


Mixer = AttentionMixer | RecurrentMixer | Convolution
