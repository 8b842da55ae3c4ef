"""Runs one request on the scheduler's thread, and hands its events to the protocol's writer on the event loop."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Send

from orbitquant.errors import GrammarError, InputError
from orbitquant.runtime.engine.generation import Generation
from orbitquant.runtime.engine.group import Backlog, Group
from orbitquant.runtime.engine.job import Job
from orbitquant.runtime.engine.teacher_forcing import PromptScoring
from orbitquant.runtime.serve.delivery import deliver, json_response, on_disconnect
from orbitquant.runtime.serve.echo import Echo, outside_text
from orbitquant.runtime.serve.errors import ApiError, bad_request, is_unexpected, server_error
from orbitquant.runtime.serve.model_thread import ModelThread
from orbitquant.runtime.serve.monitor import Tally
from orbitquant.runtime.serve.pool import Lease, ModelPool
from orbitquant.runtime.serve.protocols.interface import AnswerEvent, ApiRequest, End, Output, Usage, Waiting
from orbitquant.runtime.serve.served_model import ServedModel
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.replies.reply import Delta, Event, Reply, Result

HEARTBEAT_S = 5.0  # The longest silence of a stream, and the longest that its status waits for a model to load.
# Of an echo or an answer that is not streamed, which must be held whole. Each takes about 500 bytes.
MAX_HELD_LOGPROBS = 1_000_000
# Idle models are unloaded to make room for a reply of up to so many tokens. Few are longer, whatever their limit.
_PLANNED_REPLY_TOKENS = 8192


class _TooManyLogprobsError(InputError):
    """The answer would exceed MAX_HELD_LOGPROBS."""


class _Report(NamedTuple):
    """What a job sends to the event loop."""

    number: int  # Of the choice, or of the prompt if the job scores one.
    event: Event


_MODEL_IS_READY = _Report(0, Delta())


class Exchange:
    """One request and its answer. Making one checks and tokenizes the prompts, so do that off the event loop."""

    _thread: ModelThread  # Once the model is loaded.

    def __init__(self, pool: ModelPool, model: ServedModel, request: ApiRequest, tally: Tally) -> None:
        self._pool = pool
        self._request = request
        self._body = request.body
        self._tally = tally
        self._reports = asyncio.Queue[_Report]()
        self._group = Group(Backlog(on_room=self._wake_thread))
        self._jobs: list[Job] = []
        self._generations: dict[int, Generation] = {}  # By choice.
        self._replies: list[Reply] = []  # By choice.
        self._echoes: list[Echo] = []  # By prompt, if the request asks for them.
        self._held_logprobs = 0

        prompter = model.prompter
        assert prompter
        self._prompts = [
            prompter.check_without_decoding(prompt, self._body.settings, model.max_length)
            for prompt in self._body.prompts
        ]
        # These must pass before it responds. Each decodes one image.
        self.image_checks = [
            partial(prompter.images.check_whole, image, prompt.request.partition)
            for prompt in self._prompts
            for image in prompt.images
            if not prompter.images.is_known_whole(image, prompt.request.partition)
        ]
        requests = [prompt.request for prompt in self._prompts]
        self._prompt_tokens = sum(len(each.prompt) for each in requests)
        length = max(len(each.prompt) + min(each.max_tokens, _PLANNED_REPLY_TOKENS) for each in requests)
        self._lease = Lease(model, length, self.abort)
        if self._body.echo:
            self._hold_logprobs(self._prompt_tokens * self._body.choices)
            for given, checked in zip(self._body.prompts, requests, strict=True):
                self._echoes.append(Echo(given, checked.prompt, prompter.require_tokenizer()))

    @property
    def unfinished_jobs(self) -> int:
        return sum(not job.ended for job in self._jobs)

    def abort(self, error: ApiError | ClientDisconnect) -> None:
        """Ends the answer with this error. Call it on the event loop."""
        self._reports.put_nowait(_Report(0, error))

    async def respond(self, http: Request, send: Send) -> None:
        """Runs the request and sends its answer. However that ends, the request's jobs are cancelled."""
        watcher = asyncio.create_task(on_disconnect(http, self.abort))
        leasing = asyncio.create_task(self._lease_model())
        self._tally.usage.prompt_tokens = self._prompt_tokens
        try:
            # A stream's 200 waits a little for the model, so that a load which fails at once gets its own status.
            is_ready = await self._next_report() is _MODEL_IS_READY
            events = self._events(is_ready)
            response: Response
            if self._request.stream:
                chunks = self._request.writer.stream(events)
                response = StreamingResponse(chunks, 200, {"Cache-Control": "no-cache"}, "text/event-stream")
            else:
                response = json_response(await self._whole_answer(events))
            await response(http.scope, http.receive, partial(deliver, send))
        finally:
            watcher.cancel()
            leasing.cancel()
            for job in self._jobs:
                job.cancelled = True
            self._wake_thread()
            self._pool.release(self._lease)

    async def _lease_model(self) -> None:
        """Waits for the model and begins the replies. Its report comes before that of any job."""
        try:
            thread = await self._pool.acquire(self._lease)
            assert isinstance(thread, ModelThread)
            self._thread = thread
            await asyncio.to_thread(self._begin_replies)
        except Exception as error:  # noqa: BLE001 (the client gets it)
            self._reports.put_nowait(_Report(0, error))
        else:
            self._reports.put_nowait(_MODEL_IS_READY)

    def _begin_replies(self) -> None:
        for prompt in self._prompts:
            self._replies += self._thread.model.replies_to(prompt, self._body.settings, self._body.choices)

    def _wake_thread(self) -> None:
        if self._jobs:
            self._thread.wake()

    async def _whole_answer(self, events: AsyncIterator[AnswerEvent]) -> Json:
        deltas = defaultdict[int, list[Delta]](list)  # By choice.
        ends: dict[int, End] = {}
        async for event in events:
            if isinstance(event, Usage | Waiting):
                continue
            deltas[event.choice].append(event.delta)
            if isinstance(event, End):
                ends[event.choice] = replace(event, delta=Delta.joined(deltas[event.choice]))
        return self._request.writer.answer([ends[choice] for choice in sorted(ends)], self._tally.usage)

    async def _events(self, is_ready: bool) -> AsyncIterator[AnswerEvent]:
        """Waits for the model unless it is ready, and runs any echoes and then the choices. Raises ApiError."""
        while not is_ready:
            yield Waiting()
            is_ready = await self._next_report() is _MODEL_IS_READY
        if self._echoes:
            async for event in self._echo_events():
                yield event
        if self._body.generates:
            async for event in self._generation_events():
                yield event
        yield self._tally.usage

    async def _echo_events(self) -> AsyncIterator[AnswerEvent]:
        """Repeats the prompt of each choice. The model scores the prompts first, if the request asks for that."""
        deltas: dict[int, Delta] = {}  # By prompt.
        alternatives = self._body.settings.logprobs
        for number, echo in enumerate(self._echoes):
            if alternatives is None:
                deltas[number] = Delta(echo.text)
            else:
                on_end = partial(self._on_scored, asyncio.get_running_loop(), number)
                self._submit(PromptScoring(echo.ids, alternatives, self._prompts[number].request.partition, on_end))

        while len(deltas) < len(self._echoes):
            report = await self._next_report()
            if report is None:
                yield Waiting()
            else:
                assert isinstance(report.event, Delta)
                deltas[report.number] = report.event

        for choice in range(len(self._replies)):
            delta = deltas[choice // self._body.choices]
            if self._body.generates:
                yield Output(choice, delta)
            else:
                yield End(choice, delta, "length")

    async def _generation_events(self) -> AsyncIterator[AnswerEvent]:
        self._submit_generations()
        running = len(self._generations)
        while running:
            report = await self._next_report()
            if report is None:
                yield Waiting()
                continue
            choice, event = report
            if isinstance(event, Delta):
                self._group.backlog.count_read()
                yield Output(choice, event)
                continue
            assert isinstance(event, Result)
            running -= 1
            self._count_result(choice, event)
            if not self._request.stream:
                yield Output(choice, _as_delta(event))
            yield End(choice, self._closing_delta(choice), event.finish_reason, event.stop_string)

    def _closing_delta(self, choice: int) -> Delta:
        if not self._body.echo:
            return Delta()
        # Evaluation tools take an echo's last entry for the new token, so it must be there even for an end id.
        return Delta(logprobs=[outside_text(entry) for entry in self._replies[choice].end_logprobs])

    def _submit_generations(self) -> None:
        for choice, reply in enumerate(self._replies):
            listener = partial(self._on_reply_event, asyncio.get_running_loop(), choice)
            self._generations[choice] = reply.generation(listener, keeps_logprobs=not self._request.stream)
            self._submit(self._generations[choice])

    def _submit(self, job: Job) -> None:
        job.group = self._group
        self._jobs.append(job)
        self._thread.submit(job)

    async def _next_report(self) -> _Report | None:
        """Waits for the next report, or returns None when a heartbeat is due.

        If the request has failed, it raises the error that the client should get.
        """
        try:
            async with asyncio.timeout(HEARTBEAT_S):
                report = await self._reports.get()
        except TimeoutError:
            return None
        if not isinstance(report.event, BaseException):
            return report
        if isinstance(report.event, ClientDisconnect):
            raise report.event
        error = _as_api_error(report.event)
        self._tally.note_error(error)
        raise error

    def _count_result(self, choice: int, result: Result) -> None:
        self._tally.finish_reasons.append(result.finish_reason)
        self._tally.steps += result.steps
        self._tally.usage.completion_tokens += len(result.token_ids)
        self._tally.usage.reasoning_tokens += result.reasoning_tokens
        # A prompt counts once. Its later choices find it in the cache, and so does the first after a scored echo.
        is_first_of_prompt = choice % self._body.choices == 0
        was_scored = self._body.echo and self._body.settings.logprobs is not None
        if is_first_of_prompt and not was_scored:
            self._tally.usage.cached_tokens += result.cached_tokens

    def _hold_logprobs(self, tokens: int) -> None:
        """Counts the log-probabilities of so many more tokens of the answer, and refuses if they are too many."""
        alternatives = self._body.settings.logprobs
        if alternatives is None:
            return
        self._held_logprobs += tokens * (1 + alternatives)
        if self._held_logprobs > MAX_HELD_LOGPROBS:
            raise _TooManyLogprobsError(
                f"the answer would hold more than {MAX_HELD_LOGPROBS} log-probabilities, alternatives included. "
                "Ask for fewer, or stream it without an echo."
            )

    def _on_scored(self, loop: asyncio.AbstractEventLoop, number: int, scoring: PromptScoring) -> None:
        """Reports a scored prompt to the event loop. It runs on the scheduler's thread."""
        if is_unexpected(scoring.error):
            self._thread.check_model()
        event: Event
        try:
            event = scoring.error or self._echoes[number].with_scores(scoring.scores)
        except Exception as error:  # noqa: BLE001 (the client gets it)
            event = error
        loop.call_soon_threadsafe(self._reports.put_nowait, _Report(number, event))

    def _on_reply_event(self, loop: asyncio.AbstractEventLoop, choice: int, event: Event) -> None:
        """Reports a choice's event to the event loop. It runs on the scheduler's thread."""
        if not self._tally.first_token_at:
            self._tally.first_token_at = time.monotonic()
        if isinstance(event, Delta):
            if not self._request.stream:
                self._hold_logprobs(len(event.logprobs))
                return  # Waking the loop costs the scheduler time, and the result will hold this delta too.
            self._group.backlog.count_written()
        elif is_unexpected(event) and event is not self._generations[choice].own_error:
            self._thread.check_model()
        loop.call_soon_threadsafe(self._reports.put_nowait, _Report(choice, event))


def _as_delta(result: Result) -> Delta:
    return Delta(result.text, result.reasoning or "", result.tool_calls, result.logprobs or [])


def _as_api_error(error: BaseException) -> ApiError:
    """The client's error for a job that has failed. A failure that the client has not caused is also logged."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, GrammarError | _TooManyLogprobsError):
        return bad_request(error)
    return server_error(error)
