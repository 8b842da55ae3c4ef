"""Admits the requests that have a body, within the server's limits, and reads them off the event loop."""

import asyncio
import hashlib
import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from orbitquant.errors import ContextLengthError, InputError
from orbitquant.runtime.serve.access import Access, presented_keys
from orbitquant.runtime.serve.delivery import json_response
from orbitquant.runtime.serve.errors import ApiError, check_model_name
from orbitquant.runtime.serve.exchange import Exchange
from orbitquant.runtime.serve.model_thread import ModelThread
from orbitquant.runtime.serve.monitor import Load, tally_of
from orbitquant.runtime.serve.protocols.interface import ApiRequest, Endpoint, Post, Tokenization
from orbitquant.runtime.serve.request_log import RequestLog
from orbitquant.runtime.support.options import Settings
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.bodies.fields import MAX_REQUEST_BYTES, FieldError, IgnoredFields, abridged, parse_request

BODY_TIMEOUT_S = 60
_LARGE_BODY_BYTES = 64 << 10
Returned = TypeVar("Returned")


class Intake:
    """Keeps the open requests of all endpoints, from the first byte of a body to the last of its answer."""

    def __init__(
        self, thread: ModelThread, model_name: str, max_queue: int, access: Access, log: RequestLog | None
    ) -> None:
        self.stopping = False
        self._thread = thread
        self._model_name = model_name
        self._access = access
        self._log = log
        self._max_open = thread.model.scheduler.rows + max_queue
        # The task that reads each open request, and the request's exchange once it has one.
        self._open: dict[asyncio.Task[Exchange | Json], Exchange | None] = {}
        # Tokenizing must neither stall the event loop nor take many cores from the model. Large bodies and grammars
        # each have a thread of their own, so that plain requests never wait behind them.
        self._small_reader = ThreadPoolExecutor(1, "reader")
        self._large_reader = ThreadPoolExecutor(1, "large-reader")
        self._grammar_reader = ThreadPoolExecutor(1, "grammar-reader")

    def load(self) -> Load:
        """Counts the choices that run and that wait. An open request counts as at least one."""
        running = len(self._thread.model.scheduler.running)
        unfinished = 0
        for exchange in self._open.values():
            jobs = exchange.unfinished_jobs if exchange else 0
            unfinished += max(1, jobs)
        return Load(running=running, waiting=max(0, unfinished - running))

    def stop(self) -> None:
        """Ends every open request with an error, and refuses later ones."""
        self.stopping = True
        for reading, exchange in self._open.items():
            reading.cancel()
            if exchange:
                exchange.abort(_stopping_error())

    async def serve(self, endpoint: Endpoint, http: Request, send: Send) -> None:
        """Admits a request, reads it and answers it."""
        self._access.authorize(http.headers)
        if self.stopping:
            raise _stopping_error()
        if len(self._open) >= self._max_open:
            message = f"the server is full, with {self._max_open} requests. Try again shortly, or raise --max-queue."
            raise ApiError(429, message, "rate_limit_exceeded")

        reading = asyncio.create_task(self._read(endpoint, http))  # A task, so that `stop` can cancel it.
        self._open[reading] = None
        try:
            await asyncio.wait([reading])
            if self.stopping:
                raise _stopping_error()
            outcome = reading.result()
            if isinstance(outcome, Exchange):
                self._open[reading] = outcome
                await outcome.respond(http, send)
            else:
                await json_response(outcome)(http.scope, http.receive, send)
        except ClientDisconnect:
            pass
        finally:
            del self._open[reading]

    async def _read(self, endpoint: Endpoint, http: Request) -> Exchange | Json:
        """Receives and checks a body. Returns the exchange that is to run it, or the answer if nothing has to run."""
        content = await _receive_body(http)
        reader = self._large_reader if len(content) > _LARGE_BODY_BYTES else self._small_reader
        ignored = IgnoredFields()
        outcome: Exchange | Json
        try:
            parsed = await _run_on(reader, partial(self._parse, endpoint, content, ignored))
            if isinstance(parsed, ApiRequest):
                outcome = await self._prepare(parsed, http, reader)
            else:
                outcome = parsed
        except ContextLengthError as error:
            raise ApiError(400, abridged(error), "context_length_exceeded", endpoint.prompt_field) from None
        except FieldError as error:
            raise ApiError(400, abridged(error), field=error.field) from None
        except InputError as error:
            raise ApiError(400, abridged(error)) from None
        if self._log:
            self._log.warn_once(ignored)
        return outcome

    def _parse(self, endpoint: Endpoint, content: bytes, ignored: IgnoredFields) -> ApiRequest | Json:
        fields = parse_request(content, "the body")
        check_model_name(fields.get("model", self._model_name), self._model_name)
        request = endpoint.read(Post(fields, len(content), self._model_name, ignored, Settings()))
        if isinstance(request, Tokenization):
            return request.answer(self._thread.model.prompter, self._thread.model.max_length)
        return request

    async def _prepare(self, request: ApiRequest, http: Request, reader: ThreadPoolExecutor) -> Exchange:
        """Tokenizes a request's prompts and compiles any grammar."""
        keys = presented_keys(http.headers)
        tally = tally_of(http.scope)
        if request.body.settings.answer_formats or request.body.settings.tools:
            reader = self._grammar_reader
        return await _run_on(reader, lambda: Exchange(self._thread, _in_clients_partition(request, keys), tally))


@dataclass(frozen=True)
class EndpointApp:
    """An endpoint as an ASGI app. A handler would return before its stream ends, and so could not keep it open."""

    intake: Intake
    endpoint: Endpoint

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.intake.serve(self.endpoint, Request(scope, receive), send)


def _in_clients_partition(request: ApiRequest, keys: Sequence[str]) -> ApiRequest:
    """Gives a request a cache salt that only the same client's requests have.

    A reused prompt shows in the usage and in the time taken, so one client could otherwise test guesses at another's.
    """
    client = json.dumps([keys, request.users, request.body.settings.cache_salt])
    settings = replace(request.body.settings, cache_salt=hashlib.sha256(client.encode()).hexdigest())
    return replace(request, body=replace(request.body, settings=settings))


async def _run_on(reader: ThreadPoolExecutor, work: Callable[[], Returned]) -> Returned:
    return await asyncio.wrap_future(reader.submit(work))


async def _receive_body(http: Request) -> bytes:
    declared_bytes = int(http.headers.get("content-length", 0))
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for part in http.stream():
                body += part
                if max(declared_bytes, len(body)) > MAX_REQUEST_BYTES:
                    message = f"the body is larger than {MAX_REQUEST_BYTES >> 20} MiB. Send a shorter prompt."
                    raise ApiError(413, message, "request_too_large")
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {BODY_TIMEOUT_S} s. Send it again.") from None
    return bytes(body)


def _stopping_error() -> ApiError:
    return ApiError(503, "the server is shutting down. Send the request again once it is back.", "server_shutting_down")
