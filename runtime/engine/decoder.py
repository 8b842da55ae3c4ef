"""Runs the network over the cache: a prefill chunk, or one recorded decode step for up to 8 rows."""

import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor

from orbitquant.formats.layouts import TILE_ROWS
from orbitquant.kernels.attention import AttentionSchedule
from orbitquant.kernels.commit import Commit
from orbitquant.kernels.draw import Draw
from orbitquant.kernels.graph import Replay, record_replay, synchronize, upload
from orbitquant.kernels.limits import MAX_DECODE_ROWS
from orbitquant.kernels.op import ROW, Op, TorchCall
from orbitquant.kernels.scoring import Scoring, mask_words
from orbitquant.runtime.engine.budget import Budget
from orbitquant.runtime.engine.chunk_inputs import chunk_inputs
from orbitquant.runtime.engine.logprobs import PendingScores
from orbitquant.runtime.engine.ngram_lookup import NgramLookup
from orbitquant.runtime.engine.options import EngineOptions
from orbitquant.runtime.engine.paged_cache import PagedCache
from orbitquant.runtime.engine.request import Request
from orbitquant.runtime.engine.samplers import IDLE_SAMPLER, Samplers
from orbitquant.runtime.engine.sequence import PagedSequence
from orbitquant.runtime.engine.sizes import context_bucket_for
from orbitquant.runtime.engine.slices import Progress
from orbitquant.runtime.engine.states import RecurrentStates
from orbitquant.runtime.engine.step import DrawShape, Row, StepShape, WriteMasks
from orbitquant.runtime.network.layer import Layer
from orbitquant.runtime.network.mixers import AttentionMixer, MixTokens, PromptSpan
from orbitquant.runtime.network.network import Network
from orbitquant.runtime.network.spans import NO_SPANS, SpanInputs
from orbitquant.runtime.network.streams import NgramInputs
from orbitquant.runtime.network.workspace import Workspace

_LEAST_CHUNK = 16  # A prefill that runs out of memory with so few rows has failed.
# Rows times layers in one slice of a prefill. Each slice costs a CPU half a millisecond of Python with cold caches.
_SLICE_ROW_LAYERS = 1024
_FORCED_ROW = MAX_DECODE_ROWS  # Teacher forcing has its own, so that it does not disturb the requests that share steps.


class Decoder:
    """Owns the cache, the samplers and the recorded steps of a network. It keeps them from request to request."""

    def __init__(self, network: Network, options: EngineOptions, budget: Budget | None = None) -> None:
        """A model and its draft model share one `budget`."""
        self.network = network
        self.options = options
        self._device = network.backend.device
        self.recorded_steps: dict[StepShape, list[Replay]] = {}
        # This is no method, since the cache would then refer to the decoder, and only the collector could free them.
        self._drop_recorded_steps = partial(_drop_recorded_steps, self.recorded_steps, self._device)
        self.cache = PagedCache(network, options, budget or Budget(self._device), self._drop_recorded_steps)
        self.chunk_size = self.cache.footprint.chunk_size
        self.samplers = Samplers(network.max_length, self._device)
        # An assistant needs only the state of a prompt's last token, which is always computed. So no snapshot holds it.
        self.head_states = self.cache.states
        if network.draft_head and not network.draft_head.spec.has_cache:
            self.head_states = RecurrentStates([network.draft_head], self._device)
        self.ngrams = NgramLookup(network, _FORCED_ROW + 1, self.chunk_size)

        vocabulary = network.architecture.vocabulary
        self.mask_words = mask_words(vocabulary)
        self._rows = ROW.tensor(ROW.zeros(_FORCED_ROW + 1)).to(self._device)
        self._logits = torch.empty(_FORCED_ROW + 1, vocabulary, device=self._device)
        self._drawn = torch.zeros(MAX_DECODE_ROWS, dtype=torch.int32, device=self._device)
        self._masks = self._drawn.new_zeros(MAX_DECODE_ROWS, self.mask_words)

    def discard(self) -> None:
        """Frees the cache and the graphs at once. The decoder is of no use afterwards."""
        self.recorded_steps.clear()
        self.head_states = None
        self.cache.discard()

    def may_change_chunks(self, reuses_cache: bool) -> bool:
        """Whether a lack of memory may change how a request's positions are computed: again, or in other chunks.

        On the native kernels that changes no bit. With PyTorch's attention it is allowed only to a request that reuses
        the cache, since the last bits of such a one already depend on what happens to be cached.
        """
        return self.cache.footprint.has_native_prompts or (reuses_cache and self.options.prompt_cache)

    # Prefill

    def chunk_end(self, sequence: PagedSequence, end: int) -> int:
        """Where a sequence's next prefill chunk stops, on its way to `end`."""
        full_chunk_end = sequence.length + min(self.chunk_size, sequence.chunk_limit)
        snapshot_ends = [length for length in self.cache.snapshot_lengths(sequence) if length > sequence.length]
        return self._outside_two_way_spans(sequence, min(end, full_chunk_end, *snapshot_ends))

    def _outside_two_way_spans(self, sequence: PagedSequence, end: int) -> int:
        """Moves a chunk's end out of an image whose tokens all see each other, and so must be computed together."""
        cut_spans = sequence.prompt.spans_within(end, end)
        if not cut_spans or not self.network.architecture.has_two_way_spans:
            return end
        [span] = cut_spans
        return span.start if span.start > sequence.length else span.end

    def prefill(self, sequence: PagedSequence, end: int) -> Generator[Progress, None, Tensor]:
        """Caches one chunk: a sequence's tokens up to `end`, for which it has pages. Returns their hidden states.

        It yields every few layers, so that other work can run. If a GPU runs out of memory, it starts again in halves.
        """
        sequence.is_within_chunk = True
        hidden = yield from self._try_layers(sequence, end)
        sequence.is_within_chunk = False
        if hidden is not None:
            yield Progress.MADE  # The workspace is free now, so another prefill may take over.
            self.cache.add_chunk(sequence, end)
            return hidden

        self._drop_recorded_steps()
        sequence.chunk_limit = math.ceil((end - sequence.length) / 2)
        parts = []
        while sequence.length < end:
            part = yield from self.prefill(sequence, self.chunk_end(sequence, end))
            parts.append(part)
        return torch.cat(parts)

    def logits(self, hidden: Tensor) -> Tensor:
        """The float32 logits [rows, vocabulary] of some hidden states, from the full head."""
        work = Workspace(len(hidden), self._device)
        logits = work.floats("logits", self.network.architecture.vocabulary)
        self._run_once(list(self.network.head.ops(hidden, logits, work)))
        return logits

    def draw_after_prefill(self, request: Request, sampler: int, hidden: Tensor, write_masks: WriteMasks) -> None:
        """Draws a token into a request's sampler, from the last hidden state of each of its sequences."""
        rows = ROW.zeros(len(hidden))
        rows["sampler"] = [sampler, IDLE_SAMPLER][: len(hidden)]
        work = Workspace(len(hidden), self._device)
        draw = self.draw_shape([request])
        if draw.masked:
            self._set_masks(len(hidden), write_masks)
        head_ops, sample_ops = self._sampling_ops(hidden, ROW.tensor(rows).to(self._device), draw, work)
        self._run_once(head_ops + sample_ops)

    def _try_layers(self, sequence: PagedSequence, end: int) -> Generator[Progress, None, Tensor | None]:
        """Like `_run_layers`, but returns None if memory ran out and fewer rows may be tried. It has then no effect."""
        rows = end - sequence.length
        can_be_halved = rows > _LEAST_CHUNK and self._outside_two_way_spans(sequence, end - rows // 2) < end
        if self._device.type != "cuda" or not sequence.may_rechunk or not can_be_halved:
            return (yield from self._run_layers(sequence, end))
        states = self.cache.states
        saved_state = None
        try:
            # The layers that run before a failure advance their states. At position 0 a state counts as zero.
            if states and sequence.length:
                saved_state = states.of_sequence(sequence).clone()
            return (yield from self._run_layers(sequence, end))
        except torch.OutOfMemoryError:
            if states and saved_state is not None:
                states.of_sequence(sequence).copy_(saved_state)
            return None

    def _run_layers(self, sequence: PagedSequence, end: int) -> Generator[Progress, None, Tensor]:
        """Takes a chunk through the layers, to its hidden states. A GPU is busy while the next layers' ops are made."""
        network = self.network
        rows, place, spans = chunk_inputs(network, sequence, end, self._table_offset(sequence))
        work = Workspace(len(rows), self._device)
        residual = work.floats("residual", network.architecture.residual_width)
        ngram_inputs = self._ngram_inputs(self.ngrams.of_chunk(sequence, end), rows, is_prompt=True)
        ops_by_layer = network.ops(rows, residual, work, partial(self.mixing, rows, place, None), spans, ngram_inputs)
        layers_per_slice = max(1, _SLICE_ROW_LAYERS // len(rows))
        for first_layer in range(0, len(network.layers), layers_per_slice):
            if first_layer:
                yield Progress.MADE
            # No name may hold the ops during a pause, since a resize must be able to free the pool's tensors in them.
            self._run_once(list(chain.from_iterable(islice(ops_by_layer, layers_per_slice))))
        if network.draft_head:
            self._run_once(list(self._follow_ops(rows, residual, work, place, spans)))
        return residual

    def _run_once(self, ops: list[Op]) -> None:
        program = self.network.backend.record(ops)
        program()

    # Decode steps

    @property
    def most_following_rows(self) -> int:
        """How many rows of a step may follow another of their sequence. With recurrent states, each needs a spare one."""
        if self._all_states:
            return len(self.cache.allocator.free_indices())
        return MAX_DECODE_ROWS - 1

    @property
    def _all_states(self) -> set[RecurrentStates]:
        return {states for states in (self.cache.states, self.head_states) if states}

    def _lend_states(self, rows: Sequence[Row]) -> None:
        sequences = [row.sequence for row in rows]
        following = [number for number, sequence in enumerate(sequences) if sequence in sequences[:number]]
        if not following:
            return
        free_indices = self.cache.allocator.free_indices()[: len(following)]
        for states in self._all_states:
            states.lend(dict(zip(following, free_indices, strict=True)))

    def set_rows(self, rows: Sequence[Row], first: int = 0) -> None:
        """Sets the inputs of the next step. A step then moves each row without a draft token on by itself."""
        self._rows[first : first + len(rows)] = ROW.tensor(self.row_records(rows))
        self._lend_states(rows)

    def row_records(self, rows: Sequence[Row]) -> np.ndarray:
        """The rows as the ops take them."""
        is_active = 1
        records = [
            (token, position, sequence.index, sampler, self._rope_offset(sequence), is_active, draft_depth)
            for sequence, position, token, sampler, draft_depth in rows
        ]
        return np.array(records, ROW.dtype)

    def input_tokens(self, rows: range) -> Tensor:
        """A view of the tokens of some of the next step's rows."""
        return ROW.field(self._rows[rows.start : rows.stop], "token")

    def withdraw_draft_rows(self, rows: range) -> None:
        """Keeps the tokens of some draft rows from being accepted, in a step whose sampling has yet to be launched."""
        withdrawn = self._rows[rows.start : rows.stop]
        ROW.field(withdrawn, "sampler").fill_(IDLE_SAMPLER)
        ROW.field(withdrawn, "draft_depth").zero_()

    def draw_shape(self, requests: Sequence[Request]) -> DrawShape:
        """The sampling ops that serve all these requests in one step."""
        everything = range(self.network.architecture.vocabulary)
        ranges = [request.id_range if request.logprobs is None else everything for request in requests]
        return DrawShape(
            ids=range(min(ids.start for ids in ranges), max(ids.stop for ids in ranges)),
            selective=any(request.keeps_few for request in requests),
            masked=any(request.constraint for request in requests),
            captured=all(request.capture_sampling for request in requests),
            generator=requests[0].generator,  # A request that has one runs alone.
        )

    def step(self, shape: StepShape, write_masks: WriteMasks | None = None) -> int:
        """Launches a step, recording it first if it is the first of its shape. Returns the launches in its graphs."""
        replays = self.replays(shape, self._record)
        replays[0].run()
        if write_masks and shape.draw and shape.draw.masked:
            self._set_masks(shape.rows, write_masks)
        for replay in replays[1:]:
            replay.run()

        if not self.options.graph:
            return 0
        if shape.draw and not shape.draw.captured:
            replays = replays[:-1]
        return sum([replay.program.launches for replay in replays])

    def replays(self, shape: StepShape, record: Callable[[StepShape], list[Replay]]) -> list[Replay]:
        """The graphs of a step, which `record` makes if they have not been kept."""
        if shape not in self.recorded_steps:
            self._make_room_for_step(shape)
            self.recorded_steps[shape] = record(shape)
        return self.recorded_steps[shape]

    def forced_step(self, sequence: PagedSequence) -> Tensor:
        """Caches a sequence's next token by a decode step. Its logits [1, vocabulary] are valid until the next."""
        rows = [Row.next_of(sequence)]
        self.set_rows(rows, _FORCED_ROW)
        self.ngrams.fetch(rows, _FORCED_ROW)
        sequence.advance(1)
        self.step(StepShape(1, context_bucket_for(sequence.length), None))
        return self._logits[_FORCED_ROW:]

    def score_draw(self, row: int, alternatives: int) -> PendingScores:
        """Scores the token that a row of the latest step or prefill drew.

        It takes one row at a time, for which torch starts no threads that would then spin beside the kernels'.
        """
        return PendingScores(self._logits[row : row + 1], self._drawn[row : row + 1], alternatives)

    def move_row_first(self, row: int) -> None:
        """Makes a row of the latest step the first of the next, without waiting for the device."""
        self._rows[0] = self._rows[row]

    def keep_state_of_row(self, sequence: PagedSequence, row: int) -> None:
        """Lets a sequence's recurrent layers go on from a row of the latest step that was not its first."""
        for states in self._all_states:
            states.take_row(sequence, row)

    def forget_generator(self, generator: torch.Generator) -> None:
        """Drops the steps that were recorded with a request's own generator."""
        synchronize(self._device)
        for shape in list(self.recorded_steps):
            if shape.draw and shape.draw.generator is generator:
                del self.recorded_steps[shape]

    def _set_masks(self, rows: int, write_masks: WriteMasks) -> None:
        masks = np.zeros((rows, self.mask_words), np.int32)
        write_masks(masks)
        upload(self._masks[:rows], masks)

    def _rope_offset(self, sequence: PagedSequence) -> int:
        """What a step adds to a sequence's position, to find its row in the RoPE tables."""
        return self._table_offset(sequence) - sequence.rotary_lag

    def _table_offset(self, sequence: PagedSequence) -> int:
        """The row of the RoPE tables that a sequence's position 0 has. LongRoPE's long table follows its short one."""
        return self.network.tables.positions if sequence.uses_long_rope else 0

    # Recording

    def step_ops(
        self, rows: Tensor, residual: Tensor, work: Workspace, context_bucket: int, first_row: int = 0
    ) -> Iterator[Op]:
        """A step's ops, from the rows' tokens to their hidden states. `first_row` says where they lie among all."""
        embeddings = self.ngrams.of_step(slice(first_row, first_row + len(rows)))
        ngram_inputs = self._ngram_inputs(embeddings, rows, is_prompt=False)
        mixing = partial(self.mixing, rows, self.options.layout, context_bucket)
        yield from chain.from_iterable(self.network.ops(rows, residual, work, mixing, NO_SPANS, ngram_inputs))
        yield from self._follow_ops(rows, residual, work)

    def mixing(
        self, rows: Tensor, layout: AttentionSchedule | PromptSpan, context_bucket: int | None, layer: Layer
    ) -> MixTokens:
        """Binds a layer's attention to its cache, or its recurrence to its states."""
        mixer = layer.mixer
        if isinstance(mixer, AttentionMixer):
            return partial(mixer.ops, rows, self.cache.of_mixer(mixer, context_bucket), layout)
        assert self.cache.states
        return partial(mixer.ops, self.cache.states.for_rows(mixer, rows, is_prompt=isinstance(layout, PromptSpan)))

    def _ngram_inputs(
        self, embeddings: Mapping[Layer, Tensor], rows: Tensor, *, is_prompt: bool
    ) -> dict[Layer, NgramInputs]:
        """Gives each layer that has n-gram embeddings the states of its convolution too."""
        inputs = {}
        for layer, own_embeddings in embeddings.items():
            assert self.cache.states and layer.streams and layer.streams.convolution
            states = self.cache.states.for_rows(layer.streams.convolution, rows, is_prompt=is_prompt)
            inputs[layer] = NgramInputs(own_embeddings, states)
        return inputs

    def _follow_ops(
        self,
        rows: Tensor,
        residual: Tensor,
        work: Workspace,
        chunk: PromptSpan | None = None,
        spans: SpanInputs = NO_SPANS,
    ) -> Iterator[Op]:
        """The ops by which any draft head keeps up with the model. They run whether or not it is drafting."""
        head = self.network.draft_head
        if head:
            assert self.head_states
            states = self.head_states.for_rows(head, rows, is_prompt=chunk is not None)
            yield from head.follow_ops(states, residual, work, self.cache.of_mixer, chunk, spans)

    def _make_room_for_step(self, new_shape: StepShape) -> None:
        """Drops the recorded steps if one more would take them beyond what the budget has room for."""
        total_bytes = 0
        for shape in [*self.recorded_steps, new_shape]:
            positions = min(shape.context_bucket, self.network.max_length)
            total_bytes += self.cache.footprint.step_bytes(shape.rows, positions)
        if not self.cache.has_room_for_steps(total_bytes):
            self._drop_recorded_steps()

    def _record(self, shape: StepShape) -> list[Replay]:
        """Records a step with its rows switched off, so that a capture's trial run advances no recurrent state."""
        rows = self._rows[: shape.rows] if shape.draw else self._rows[_FORCED_ROW:]
        saved_rows = rows.clone()
        ROW.field(rows, "active").zero_()
        try:
            return self._record_parts(rows, shape)
        finally:
            rows.copy_(saved_rows)

    def _record_parts(self, rows: Tensor, shape: StepShape) -> list[Replay]:
        """Records a step as one replay, or as several if it has masks or its sampling is not captured."""
        network = self.network
        record = partial(record_replay, network.backend, graph=self.options.graph)
        work = Workspace(shape.rows, self._device)
        residual = work.floats("residual", network.architecture.residual_width)
        ops = list(self.step_ops(rows, residual, work, shape.context_bucket, 0 if shape.draw else _FORCED_ROW))
        draw = shape.draw
        if draw is None:
            return [record([*ops, *network.head.ops(residual, self._logits[_FORCED_ROW:], work)])]

        head_ops, sample_ops = self._sampling_ops(residual, rows, draw, work)
        replays = []
        if draw.masked:
            # The layers need no mask, so they get their own graph, which a GPU runs while the host computes the masks.
            replays.append(record(ops))
            ops = []
        if draw.captured:
            state = (rows, self.samplers.records, self.samplers.history)
            replays.append(record(ops + head_ops + sample_ops, state=state, generator=draw.generator))
        else:
            replays.append(record(ops + head_ops))
            replays.append(record(sample_ops, graph=False))
        return replays

    def _sampling_ops(
        self, hidden: Tensor, rows: Tensor, draw: DrawShape, work: Workspace
    ) -> tuple[list[Op], list[Op]]:
        """The ops from hidden states to logits, and those from logits to tokens."""
        head = self.network.head
        samplers = self.samplers
        first_id = draw.ids.start - draw.ids.start % TILE_ROWS
        logits = self._logits[: len(rows), : draw.ids.stop - first_id]
        masks = self._masks[: len(rows)]
        drawn = self._drawn[: len(rows)]
        scoring = Scoring(
            logits, rows, samplers.records, samplers.history, first_id, masks, samplers.bias_ids, samplers.bias_values
        )
        wanted_tiles = None
        if draw.selective and head.coarse:
            wanted_tiles = torch.empty(len(rows), scoring.tiles, dtype=torch.uint8, device=self._device)
            head_ops = list(head.selective_ops(hidden, scoring, wanted_tiles, work))
        else:
            head_ops = list(head.ops(hidden, logits, work, first_id))
        if draw.generator is None:
            return head_ops, [Draw(scoring, drawn, wanted_tiles), Commit(scoring, drawn)]
        noise = torch.empty(self.network.architecture.vocabulary, device=self._device)
        fill_noise = TorchCall(partial(noise.exponential_, generator=draw.generator))
        return head_ops, [fill_noise, Draw(scoring, drawn, wanted_tiles, noise), Commit(scoring, drawn)]


def _drop_recorded_steps(recorded_steps: dict[StepShape, list[Replay]], device: torch.device) -> None:
    synchronize(device)  # A graph must not be freed while it runs.
    recorded_steps.clear()
