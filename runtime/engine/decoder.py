"""The decode loop: one recorded step holds the forward pass, guidance and sampling for all its rows."""

from collections import deque
from collections.abc import Generator
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile

import torch
from torch import Tensor

from orbitquant.errors import NumericalError
from orbitquant.kernels.attention import AttentionLayout
from orbitquant.kernels.graph import Replay, Snapshot, record_replay, synchronize
from orbitquant.kernels.layouts import TILE_ROWS
from orbitquant.kernels.op import ROW, Op, TorchCall
from orbitquant.kernels.sample import Sample
from orbitquant.kernels.scoring import SAMPLER, Scoring, Status
from orbitquant.runtime.engine.forward import Forward
from orbitquant.runtime.engine.request import Request
from orbitquant.runtime.network.layer import PromptSpan
from orbitquant.runtime.network.network import Network
from orbitquant.runtime.network.workspace import Workspace

FIRST_CAPACITY = 256


@dataclass(frozen=True)
class DecodeOptions:
    cache_dtype: torch.dtype = torch.bfloat16
    layout: AttentionLayout = AttentionLayout.ORDERED
    grow_cache: bool = False  # Start small and double, instead of allocating the whole budget.
    queue_depth: int = 1  # Steps launched before the host waits for the first of them.
    graph: bool = True
    capture_sampling: bool = True

    def forward(self, network: Network, slots: int, positions: int) -> Forward:
        capacity = min(positions, FIRST_CAPACITY) if self.grow_cache else positions
        return Forward(network, slots, capacity, self.cache_dtype, self.layout)


@dataclass(eq=False)
class Sequence:
    """A request in a decoder's rows, as far as the host has seen."""

    request: Request
    rows: slice
    tokens: list[int] = field(default_factory=list)  # An end id included.
    status: Status = Status.RUNNING
    launched: int = 1  # Tokens that are drawn or queued.

    @property
    def running(self) -> bool:
        return self.status is Status.RUNNING

    @property
    def output(self) -> list[int]:
        return self.tokens[:-1] if self.status is Status.STOPPED else self.tokens

    def check_finite(self) -> None:
        if self.status is Status.NOT_FINITE:
            raise NumericalError(
                f"the logits for new token {len(self.tokens) + 1} are NaN or infinite. "
                "The weights are probably damaged; download or quantize them again."
            )


@dataclass(frozen=True)
class _QueuedStep:
    samplers: Snapshot
    sequences: list[Sequence]
    random_state: Tensor | None  # From before the step.


class Decoder:
    """Owns a step's graph, its buffers and 1 to 8 rows. A guided request takes two adjacent ones."""

    def __init__(
        self,
        network: Network,
        options: DecodeOptions,
        *,
        rows: int,
        positions: int,
        ids: range,
        selective: bool = True,
        generator: torch.Generator | None = None,
    ) -> None:
        """Only the head's rows for `ids` are read. A generator replaces Philox, and then serves one request."""
        self._network, self._options, self._positions, self._generator = network, options, positions, generator
        self.forward = options.forward(network, rows, positions)
        self.sequences: list[Sequence] = []
        self.launches_in_graph = 0
        self._queue: deque[_QueuedStep] = deque()
        self._replays: dict[int, list[Replay]] = {}  # By the number of rows that they run.
        self._cached: list[list[int]] = [[] for _ in range(rows)]  # What each free slot still holds.

        device = network.backend.device
        self._first_id = ids.start - ids.start % TILE_ROWS
        self._logits = torch.empty(rows, ids.stop - self._first_id, device=device)
        self._samplers = SAMPLER.tensor(SAMPLER.zeros(rows)).to(device)
        self._history = torch.empty(rows, positions + 1, dtype=torch.int32, device=device)
        self._noise = torch.empty(network.architecture.vocabulary, device=device) if generator else None
        self._wanted_tiles = None
        if selective and network.head.coarse:
            tiles = -(-self._logits.shape[1] // TILE_ROWS)
            self._wanted_tiles = torch.empty(rows, tiles, dtype=torch.uint8, device=device)

    @classmethod
    def for_request(
        cls, network: Network, options: DecodeOptions, request: Request, generator: torch.Generator | None = None
    ) -> "Decoder":
        return cls(
            network,
            options,
            rows=len(request.prompts),
            positions=request.positions,
            ids=request.id_range,
            selective=request.sampling.keeps_few,
            generator=generator if request.sampling.temperature > 0 else None,
        )

    def generate(self, request: Request, *, reuse_cache: bool = False) -> Generator[int, None, None]:
        """Run a request alone, and yield each token but an end id. Closing the iterator frees the rows."""
        sequence = self.admit(request, reuse_cache=reuse_cache)
        try:
            while True:
                sequence.check_finite()
                if sequence.status is not Status.STOPPED:
                    yield sequence.tokens[-1]
                if not sequence.running:
                    return
                self.advance()
        finally:
            self.release(sequence)

    def free_rows(self, count: int) -> slice | None:
        """The first run of `count` rows that no request holds."""
        taken = {row for sequence in self.sequences for row in range(sequence.rows.start, sequence.rows.stop)}
        runs = (slice(first, first + count) for first in range(self.forward.slots - count + 1))
        return next((run for run in runs if taken.isdisjoint(range(run.start, run.stop))), None)

    def admit(self, request: Request, *, reuse_cache: bool = False) -> Sequence:
        """Prefill free rows and draw the first token. `reuse_cache` skips what their last request left in them."""
        rows = self.free_rows(len(request.prompts))
        if rows is None or request.positions > self._positions:
            raise ValueError(
                f"the decoder has no room for {len(request.prompts)} row(s) of {request.positions} positions."
            )
        sequence = Sequence(request, rows)
        self._make_room(max(map(len, request.prompts)))
        try:
            for slot, prompt in enumerate(request.prompts, rows.start):
                cached, self._cached[slot] = self._cached[slot] if reuse_cache else [], []
                kept = _common_length(cached, list(prompt[:-1]))
                self.forward.prefill(prompt[kept:], PromptSpan(slot, kept, self._network.rope_offset(len(prompt))))
            self._samplers[rows] = SAMPLER.tensor(request.samplers())
            self._history[rows.start, : len(request.history)] = torch.tensor(request.history, dtype=torch.int32)
            head_ops, sample_ops = self._sampling_ops(rows, Workspace(len(request.prompts), self._logits.device))
            self._network.backend.record(head_ops + sample_ops)()
            self._absorb(Snapshot(self._samplers), [sequence])
        except BaseException:
            self._silence(rows)
            raise
        self.sequences.append(sequence)
        return sequence

    def advance(self) -> None:
        """Add one token to every running sequence that the oldest queued step served."""
        while len(self._queue) < self._options.queue_depth and self._launch():
            pass
        if self._queue:
            step = self._queue.popleft()
            self._absorb(step.samplers, step.sequences)

    def release(self, sequence: Sequence) -> None:
        """Free a request's rows, finished or not."""
        self.sequences.remove(sequence)
        self._silence(sequence.rows)
        # Under LongRoPE the next prompt may need its keys turned by the other table.
        intact = sequence.status is not Status.NOT_FINITE and self._network.architecture.rope_switch is None
        for slot, prompt in enumerate(sequence.request.prompts, sequence.rows.start):
            self._cached[slot] = [*prompt, *sequence.tokens[:-1]] if intact else []
        if self._generator and self._queue and (state := self._queue[0].random_state) is not None:
            self._generator.set_state(state)  # Steps queued past the end drew numbers that the request did not use.
        if not self.sequences:
            self._queue.clear()
            synchronize(self._logits.device)  # The graph may be freed next.

    def _silence(self, rows: slice) -> None:
        self._samplers[rows] = 0
        ROW.field(self.forward.rows, "active")[rows] = 0

    def _launch(self) -> bool:
        due = [s for s in self.sequences if s.running and s.launched < s.request.max_tokens]
        if not due or not all(map(self._switch_rope, due)):
            return False
        self._make_room(max(len(prompt) + s.launched for s in due for prompt in s.request.prompts))
        replays = self._recorded(max(sequence.rows.stop for sequence in due))
        random_state = self._generator.get_state() if self._generator else None
        for replay in replays:
            replay.run()
        for sequence in due:
            sequence.launched += 1
        self._queue.append(_QueuedStep(Snapshot(self._samplers), due, random_state))
        return True

    def _absorb(self, samplers: Snapshot, sequences: list[Sequence]) -> None:
        records = SAMPLER.records(samplers.read())
        for sequence in sequences:
            if sequence.running:
                record = records[sequence.rows.start]
                sequence.status = Status(record["status"])
                if record["step"] > len(sequence.tokens):
                    sequence.tokens.append(int(record["token"]))

    def _make_room(self, length: int) -> None:
        if length > self.forward.capacity:
            synchronize(self._logits.device)
            self._replays.clear()
            self.forward.grow_to_hold(length, self._positions)

    def _switch_rope(self, sequence: Sequence) -> bool:
        """Rebuild a cache whose next step passes LongRoPE's length. False while its tokens are still in the queue."""
        switch = self._network.architecture.rope_switch
        for slot, prompt in enumerate(sequence.request.prompts, sequence.rows.start):
            if len(prompt) + sequence.launched - 1 == switch:
                if self._queue:
                    return False
                self.forward.switch_rope(slot, [*prompt, *sequence.tokens])
        return True

    def _sampling_ops(self, rows: slice, work: Workspace) -> tuple[list[Op], list[Op]]:
        """From hidden states to logits, and from logits to tokens."""
        head, hidden = self._network.head, self.forward.residual[rows]
        scoring = Scoring(self._logits[rows], self._samplers[rows], self._history[rows], self._first_id)
        wanted = None if self._wanted_tiles is None else self._wanted_tiles[rows]
        if wanted is None:
            head_ops = list(head.ops(hidden, scoring.logits, work, self._first_id))
        else:
            head_ops = list(head.selective_ops(hidden, scoring, wanted, work))
        sample = Sample(scoring, self.forward.rows[rows], wanted, self._noise)
        if self._noise is None:
            return head_ops, [sample]
        return head_ops, [TorchCall(partial(self._noise.exponential_, generator=self._generator)), sample]

    def _recorded(self, rows: int) -> list[Replay]:
        """The step for the first so many rows."""
        if rows not in self._replays:
            backend, options = self._network.backend, self._options
            work = Workspace(rows, backend.device)
            head_ops, sample_ops = self._sampling_ops(slice(rows), work)
            ops = [*self.forward.step_ops(work), *head_ops]
            if options.capture_sampling:
                state = (self.forward.rows, self._samplers, self._history)
                replays = [
                    record_replay(
                        backend, ops + sample_ops, graph=options.graph, state=state, generator=self._generator
                    )
                ]
            else:
                replays = [
                    record_replay(backend, ops, graph=options.graph),
                    record_replay(backend, sample_ops, graph=False),
                ]
            self._replays[rows] = replays
            self.launches_in_graph = replays[0].program.launches if options.graph else 0
        return self._replays[rows]


def _common_length(first: list[int], second: list[int]) -> int:
    return sum(takewhile(bool, map(int.__eq__, first, second)))
