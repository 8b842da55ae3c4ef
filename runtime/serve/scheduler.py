"""Several requests in one decoder. They join and leave between steps, and none can tell that it has neighbours."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

from orbitquant.errors import InputError, NumericalError
from orbitquant.kernels.op import MAX_DECODE_ROWS
from orbitquant.runtime.engine.decoder import FIRST_CAPACITY, Decoder, Sequence
from orbitquant.runtime.text.model import Model
from orbitquant.runtime.text.prompts import Prompt, Settings
from orbitquant.runtime.text.reply import Reply, Result

Event = str | Result | Exception  # Pieces of text, then one of the other two.


@dataclass(eq=False)
class Ticket:
    reply: Reply
    listener: Callable[[Event], None]
    cancelled: bool = False  # Any thread may set it. The request leaves before the next step, without an event.


def check_shareable(settings: Settings) -> None:
    if settings.draw != "philox":
        raise InputError("--draw torch ties a decoder to one request. Leave it out, or use `generate`.")


def lasting_decoder(model: Model, rows: int, *, capture_sampling: bool = True) -> Decoder:
    """One that fits any request that the model accepts."""
    options = replace(model.placed.decoding, capture_sampling=capture_sampling)
    ids = range(max([model.prompter.text_ids[-1], *model.prompter.end_ids]) + 1)
    try:
        return Decoder(model.network, options, rows=rows, positions=model.network.max_length - 1, ids=ids)
    except InputError as error:
        raise InputError(f"{error} Each of {rows} row(s) has room for --max-length tokens.") from None


class Scheduler:
    """First come, first served. One thread calls `submit` and `step`; any may call `prepare`."""

    def __init__(self, model: Model, rows: int = MAX_DECODE_ROWS, *, capture_sampling: bool = True) -> None:
        self.model, self.rows, self._capture_sampling = model, rows, capture_sampling
        self.waiting: deque[Ticket] = deque()
        self.running: dict[Ticket, Sequence] = {}
        self._decoder: Decoder | None = lasting_decoder(model, rows, capture_sampling=capture_sampling)

    @property
    def decoder(self) -> Decoder:
        if self._decoder is None:
            self._decoder = lasting_decoder(self.model, self.rows, capture_sampling=self._capture_sampling)
        return self._decoder

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def prepare(self, prompt: Prompt, settings: Settings) -> Reply:
        """Tokenize a request and draw its key, or refuse it."""
        check_shareable(settings)
        reply, _ = self.model.begin_reply(prompt, settings)
        if len(reply.request.prompts) > self.rows:
            raise InputError("guidance takes two rows, and there is only one. Raise --rows.")
        return reply

    def submit(self, ticket: Ticket) -> None:
        self.waiting.append(ticket)

    def step(self) -> None:
        """Fill the free rows, then give every running request a token. Failures go to the listeners."""
        try:
            self._drop_cancelled()
            while self.waiting and self._admit_next():
                pass
            if self.running:
                self._advance()
        except Exception as error:  # noqa: BLE001
            # The step itself broke, so no row can be trusted. Those who wait get a new decoder.
            failed, self.running, self._decoder = self.running, {}, None
            for ticket in failed:
                ticket.listener(error)
        if not self.busy and self._has_grown():
            self._decoder = None

    def _has_grown(self) -> bool:
        grows = self.model.placed.decoding.grow_cache
        return grows and self._decoder is not None and self._decoder.forward.capacity > FIRST_CAPACITY

    def _drop_cancelled(self) -> None:
        self.waiting = deque(ticket for ticket in self.waiting if not ticket.cancelled)
        for ticket in [ticket for ticket in self.running if ticket.cancelled]:
            self._release(ticket)

    def _admit_next(self) -> bool:
        """False if the first in line has to wait. Nobody overtakes it, or a guided request could wait for ever."""
        request = self.waiting[0].reply.request
        if self.running and self.decoder.free_rows(len(request.prompts)) is None:
            return False
        ticket = self.waiting.popleft()
        if not ticket.cancelled:
            try:
                # No cache is reused: keys that a decode step wrote can differ in their last bit from a prefill's.
                self.running[ticket] = self.decoder.admit(request)
            except Exception as error:  # noqa: BLE001  # A prefill writes only to its own rows.
                ticket.listener(error)
            else:
                self._deliver(ticket)
        return True

    def _advance(self) -> None:
        try:
            self.decoder.advance()
        except InputError as error:  # No memory to grow the cache, which only the longest request needs.
            self._end(max(self.running, key=lambda ticket: _length(self.running[ticket])), error)
        for ticket in list(self.running):
            self._deliver(ticket)

    def _deliver(self, ticket: Ticket) -> None:
        sequence, reply = self.running[ticket], ticket.reply
        try:
            sequence.check_finite()
        except NumericalError as error:
            return self._end(ticket, error)
        text = "".join(map(reply.push, sequence.output[len(reply.token_ids) :]))
        finished = reply.met_stop_string or not sequence.running
        if piece := text + (reply.finish() if finished else ""):
            ticket.listener(piece)
        if finished:
            self._end(ticket, self.model.result(reply, self.decoder))

    def _end(self, ticket: Ticket, outcome: Result | Exception) -> None:
        self._release(ticket)
        ticket.listener(outcome)

    def _release(self, ticket: Ticket) -> None:
        self.decoder.release(self.running[ticket])
        del self.running[ticket]


def _length(sequence: Sequence) -> int:
    return max(map(len, sequence.request.prompts)) + sequence.launched
