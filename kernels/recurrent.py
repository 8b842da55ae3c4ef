"""The ops that keep a state: a delay, and the convolution, matrix update and gate of Mamba-2 and gated DeltaNet."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from orbitquant.kernels.limits import MAX_DECODE_ROWS
from orbitquant.kernels.op import ROW, Op, check_floats, check_tensor, row_fields

CONVOLUTION_TAPS = 4
MAX_KEY_SIZE = 256
STATE_ROWS = 2 * MAX_DECODE_ROWS  # One for each sequence, and then a spare one for each row of a step.
_CHUNK_ROWS = 64

# Takes a state [size] and a range of rows. Returns the state after those rows, and their results [rows, width].
Advance = Callable[[Tensor, slice], tuple[Tensor, Tensor]]


@dataclass(frozen=True, eq=False)
class States:
    """Each sequence's recurrent state, with the rows that advance it. A state counts as zero at position 0.

    In a step, a row that follows another of its sequence holds a draft token, which may be rejected. So it leaves
    its result in the spare state MAX_DECODE_ROWS + its own number.
    """

    rows: Tensor
    table: Tensor  # float32 [STATE_ROWS, size]. It needs only the rows that `places` names, or that a prompt uses.
    is_prompt: bool
    places: Tensor | None = None  # int32 [STATE_ROWS]: the table's row for each state, if not its own number.

    def columns(self, begin: int, end: int) -> "States":
        """The same rows, with one part of each state."""
        return replace(self, table=self.table[:, begin:end])

    def check(self, size: int) -> None:
        """Raises ValueError unless the rows are sound, and each state has `size` floats."""
        count = len(self.rows)
        device = self.table.device
        state_rows = len(self.table) if self.is_prompt or self.places is not None else STATE_ROWS
        check_tensor("rows", self.rows, torch.int32, (count, ROW.words), device)
        check_floats("the states", self.table, (state_rows, size), device)
        check_tensor("places", self.places, torch.int32, (STATE_ROWS,), device)
        if count > MAX_DECODE_ROWS and not self.is_prompt:
            raise ValueError(f"a step has up to {MAX_DECODE_ROWS} rows, not {count}.")

    def run(self, advance: Advance) -> Tensor:
        """Advances the states through all rows, a whole prompt at once, and returns the rows' results."""
        active, positions, sequences = row_fields(self.rows, "position", "sequence")
        places = torch.arange(len(self.table), device=active.device) if self.places is None else self.places.long()
        own_states = places[sequences]
        # Indices stay tensors of one element, since reading one on the host would break graph capture.
        if self.is_prompt:
            before = torch.where(positions[0] > 0, self.table[own_states[:1]][0], 0.0)
            after, results = advance(before, slice(None))
            self.table[own_states[:1]] = after.detach()[None]
            return results

        outputs = []
        targets = own_states.clone()  # The row of the table that each row writes.
        for row in range(len(self.rows)):
            own = slice(row, row + 1)
            source = own_states[own]
            for earlier in range(row):
                follows = active[earlier] & (sequences[earlier] == sequences[row])
                source = torch.where(follows, targets[earlier], source)
                targets[own] = torch.where(follows, places[MAX_DECODE_ROWS + row], targets[own])
            before = torch.where(positions[row] > 0, self.table[source][0], 0.0)
            after, result = advance(before, own)
            self.table[targets[own]] = torch.where(active[row], after, self.table[targets[own]])
            outputs.append(torch.where(active[row], result, 0.0))
        return torch.cat(outputs)


@dataclass(frozen=True, eq=False)
class Delay(Op):
    """Gives each row the x of the position before it, and zeros at position 0."""

    kernel = "delay"
    states: States  # Each sequence's latest x.
    x: Tensor  # float32 [rows, width]
    out: Tensor

    def __post_init__(self) -> None:
        shape = (len(self.states.rows), self.x.shape[-1])
        self.states.check(shape[1])
        check_floats("x", self.x, shape, self.states.table.device)
        check_floats("out", self.out, shape, self.states.table.device)

    def reference(self) -> None:
        def advance(latest: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
            inputs = torch.cat([latest[None], self.x[rows]])
            return inputs[-1], inputs[:-1]

        self.out.copy_(self.states.run(advance))


@dataclass(frozen=True, eq=False)
class Convolve(Op):
    """A causal convolution of each channel of x on its own, and then SiLU."""

    kernel = "convolve"
    states: States  # The inputs before a row's own: [CONVOLUTION_TAPS - 1, channels], flattened.
    x: Tensor  # float32 [rows, channels]
    taps: Tensor  # [CONVOLUTION_TAPS, channels], the last for a row's own input
    bias: Tensor
    out: Tensor

    def __post_init__(self) -> None:
        rows = len(self.states.rows)
        channels = len(self.bias)
        device = self.states.table.device
        self.states.check((CONVOLUTION_TAPS - 1) * channels)
        check_floats("x", self.x, (rows, channels), device)
        check_floats("out", self.out, (rows, channels), device)
        check_tensor("taps", self.taps, torch.float32, (CONVOLUTION_TAPS, channels), device)
        check_tensor("bias", self.bias, torch.float32, (channels,), device)

    def reference(self) -> None:
        def advance(earlier: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
            inputs = torch.cat([earlier.view(CONVOLUTION_TAPS - 1, -1), self.x[rows]])
            sums = (inputs.unfold(0, CONVOLUTION_TAPS, 1) * self.taps.T).sum(dim=2) + self.bias
            return inputs[1 - CONVOLUTION_TAPS :].flatten(), functional.silu(sums)

        self.out.copy_(self.states.run(advance))


@dataclass(frozen=True, eq=False)
class GatedConvolve(Op):
    """A causal convolution of each channel on its own, of any length and dilation, between two optional gates."""

    kernel = "gated_convolve"
    states: States  # The inputs before a row's own: [(taps - 1) * dilation, channels], flattened.
    x: Tensor  # float32 [rows, channels]
    taps: Tensor  # [taps, channels], the last for a row's own input
    out: Tensor
    in_gates: Tensor | None = None  # They multiply x.
    out_gates: Tensor | None = None  # They multiply the result.
    dilation: int = 1
    silu: bool = False
    accumulate: bool = False

    def __post_init__(self) -> None:
        channels = self.taps.shape[-1]
        device = self.states.table.device
        self.states.check((self.tap_count - 1) * self.dilation * channels)
        check_tensor("taps", self.taps, torch.float32, (self.tap_count, channels), device)
        for name in ("x", "in_gates", "out_gates", "out"):
            check_floats(name, getattr(self, name), (len(self.states.rows), channels), device)

    @property
    def tap_count(self) -> int:
        return len(self.taps)

    def reference(self) -> None:
        remembered = (self.tap_count - 1) * self.dilation
        gated = self.x if self.in_gates is None else self.x * self.in_gates

        def advance(earlier: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
            inputs = torch.cat([earlier.view(remembered, -1), gated[rows]])
            windows = inputs.unfold(0, remembered + 1, 1)[:, :, :: self.dilation]
            sums = (windows * self.taps.T).sum(dim=2)
            if self.silu:
                sums = functional.silu(sums)
            if self.out_gates is not None:
                sums = sums * self.out_gates[rows]
            return inputs[-remembered:].flatten(), sums

        result = self.states.run(advance)
        self.out.copy_(self.out + result if self.accumulate else result)


class _HeadInputs(NamedTuple):
    """A recurrence's inputs, with the heads first: [heads, rows, ...]."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    log_decays: Tensor  # [heads, rows]
    strengths: Tensor  # [heads, rows]: how strongly a row writes its value

    def of_rows(self, rows: slice) -> "_HeadInputs":
        return _HeadInputs(*(part[:, rows] for part in self))

    def without_non_finite_writes(self) -> tuple["_HeadInputs", Tensor]:
        """Zeroes NaN and infinity in all that enters the state. Also returns the rows they reach: [heads, rows, 1]."""
        writes = (self.keys, self.values, self.log_decays, self.strengths)
        heads, rows = self.log_decays.shape
        is_finite = torch.stack([part.isfinite().reshape(heads, rows, -1).all(dim=2) for part in writes]).all(dim=0)
        is_spoilt = (~is_finite).cumsum(dim=1)[..., None] > 0
        return _HeadInputs(self.queries, *(part.nan_to_num(0, 0, 0) for part in writes)), is_spoilt


@dataclass(frozen=True, eq=False)
class Recur(Op):
    """Writes each row's value into a matrix for each head under its key, and reads the matrix with its query."""

    kernel = "recur"
    states: States  # [heads, value_size, key_size], flattened.
    queries: Tensor  # [rows, key heads * key_size]
    keys: Tensor
    values: Tensor  # [rows, heads * value_size]
    steps: Tensor  # [rows, heads]
    strengths: Tensor | None  # Likewise. With them it is the gated delta rule, and without them Mamba-2.
    step_bias: Tensor  # [heads]
    rates: Tensor  # [heads]: a row multiplies the state by exp(-rate * softplus(step + step_bias))
    skips: Tensor  # [heads]: the share of a row's value that goes straight to its result
    key_size: int
    out: Tensor  # In the shape of the values.

    def __post_init__(self) -> None:
        rows = len(self.states.rows)
        heads = len(self.rates)
        device = self.states.table.device
        key_width = self.keys.shape[-1]
        value_width = heads * self.value_size
        if key_width % self.key_size or heads % (key_width // self.key_size):
            raise ValueError(f"{key_width} lanes of keys of {self.key_size} do not serve {heads} heads.")
        self.states.check(value_width * self.key_size)
        widths = dict(queries=key_width, keys=key_width, values=value_width, out=value_width, steps=heads)
        if self.strengths is not None:
            widths["strengths"] = heads
        for name, width in widths.items():
            check_floats(name, getattr(self, name), (rows, width), device)
        for name in ("step_bias", "rates", "skips"):
            check_tensor(name, getattr(self, name), torch.float32, (heads,), device)

    @property
    def value_size(self) -> int:
        return self.values.shape[-1] // len(self.rates)

    def reference(self) -> None:
        inputs = self._head_inputs()

        def advance(before: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
            state = before.view(-1, self.value_size, self.key_size)
            own = inputs.of_rows(rows)
            # A chunk's products would carry a NaN back to earlier rows, which other prompts may reuse. So it is taken
            # out, and put into the results from its own row on.
            finite, is_spoilt = own.without_non_finite_writes()
            results = []
            for chunk in zip(*(part.split(_CHUNK_ROWS, dim=1) for part in finite), strict=True):
                state, result = self._through_chunk(state, _HeadInputs(*chunk))
                results.append(result)
            outputs = torch.cat(results, dim=1) + self.skips[:, None, None] * own.values
            outputs = outputs.masked_fill(is_spoilt, torch.nan)
            state = state.masked_fill(is_spoilt[:, -1:], torch.nan)
            return state.flatten(), outputs.transpose(0, 1).flatten(1)

        self.out.copy_(self.states.run(advance))

    def _head_inputs(self) -> _HeadInputs:
        queries = self._by_head(self.queries, self.key_size)
        keys = self._by_head(self.keys, self.key_size)
        values = self._by_head(self.values, self.value_size)
        steps = functional.softplus(self.steps + self.step_bias).T
        log_decays = -self.rates[:, None] * steps
        if self.strengths is None:
            return _HeadInputs(queries, keys, values, log_decays, strengths=steps)
        queries = _unit_length(queries) * self.key_size**-0.5
        return _HeadInputs(queries, _unit_length(keys), values, log_decays, self.strengths.sigmoid().T)

    def _by_head(self, table: Tensor, size: int) -> Tensor:
        """Turns [rows, some heads * size] into [heads, rows, size], by repeating each head for its group."""
        own = table.reshape(len(table), -1, size).transpose(0, 1)
        return own[:, None].expand(-1, len(self.rates) // len(own), -1, -1).flatten(0, 1)

    def _through_chunk(self, state: Tensor, chunk: _HeadInputs) -> tuple[Tensor, Tensor]:
        """Unrolls the recurrence over some rows into matrix products. Returns the new state and the rows' results."""
        queries, keys, values, log_decays, strengths = chunk
        totals = log_decays.double().cumsum(dim=1)  # Their differences would lose digits in float32.
        decay_since_start = totals.float().exp()[..., None]
        decay_between = (totals[:, :, None] - totals[:, None]).float().clamp_max(0).exp().tril()  # From row j to row i.
        changes = strengths[..., None] * values
        if self.strengths is not None:
            # Under the delta rule, a row's change depends on those before it, which makes a triangular system.
            changes = changes - strengths[..., None] * decay_since_start * (keys @ state.mT)
            if keys.shape[1] > 1:
                couplings = strengths[..., None] * decay_between * (keys @ keys.mT)
                changes = torch.linalg.solve_triangular(couplings, changes, upper=False, unitriangular=True)
        results = decay_since_start * (queries @ state.mT) + (decay_between * (queries @ keys.mT)) @ changes
        new_state = state * decay_since_start[:, -1:] + changes.mT @ (keys * decay_between[:, -1, :, None])
        return new_state, results


def _unit_length(x: Tensor) -> Tensor:
    return x * (x.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt()


@dataclass(frozen=True, eq=False)
class Gate(Op):
    """Multiplies x by the sigmoid of `gates`, or by their SiLU. With fewer gates, each serves a run of columns."""

    kernel = "gate"
    x: Tensor
    gates: Tensor
    silu: bool
    out: Tensor

    def __post_init__(self) -> None:
        rows, columns = self.x.shape
        gate_count = self.gates.shape[-1]
        check_floats("x", self.x, (rows, columns), self.x.device)
        check_floats("gates", self.gates, (rows, gate_count), self.x.device)
        check_floats("out", self.out, (rows, columns), self.x.device)
        if columns % gate_count:
            raise ValueError(f"{gate_count} gates do not divide {columns} columns.")

    def reference(self) -> None:
        factors = functional.silu(self.gates) if self.silu else self.gates.sigmoid()
        self.out.copy_((self.x.unflatten(1, (factors.shape[1], -1)) * factors[:, :, None]).flatten(1))
