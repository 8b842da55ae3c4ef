"""Admits the requests that have a body, within the server's limits, and reads them off the event loop."""

import asyncio
import hashlib
import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from orbitquant.errors import InputError
from orbitquant.runtime.serve.access import Access, presented_keys
from orbitquant.runtime.serve.catalog import Catalog
from orbitquant.runtime.serve.counting import count_tokens
from orbitquant.runtime.serve.defaults import RequestDefaults
from orbitquant.runtime.serve.delivery import json_response
from orbitquant.runtime.serve.embedding_exchange import EmbeddingExchange
from orbitquant.runtime.serve.errors import ApiError, bad_request
from orbitquant.runtime.serve.exchange import Exchange
from orbitquant.runtime.serve.monitor import Load, Tally, tally_of
from orbitquant.runtime.serve.pool import ModelPool
from orbitquant.runtime.serve.protocols.interface import (
    AnyRequest,
    ApiRequest,
    Count,
    EmbeddingRequest,
    Endpoint,
    Post,
    Tokenization,
)
from orbitquant.runtime.serve.request_log import RequestLog
from orbitquant.runtime.serve.served_model import ServedModel
from orbitquant.runtime.support.options import Settings
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.bodies.fields import MAX_REQUEST_BYTES, FieldError, IgnoredFields, parse_request
from orbitquant.runtime.text.bodies.images import media_bytes
from orbitquant.runtime.text.images import has_images

BODY_TIMEOUT_S = 60
# Until its body is read, a request may turn out to be a count, which takes no place in a model's queue.
MAX_READING_BEYOND_QUEUE = 128
MAX_BODY_BYTES = 128 << 20  # An agent sends all its screenshots with every turn, at about a megabyte each.
MAX_READING_BYTES = 2 * MAX_BODY_BYTES  # Of all bodies that are being read.
MAX_OPEN_IMAGE_BYTES = 8 * MAX_BODY_BYTES  # Of the base64 of all requests that have a place in a queue.
_LARGE_BODY_BYTES = 64 << 10

Returned = TypeVar("Returned")
AnyExchange = Exchange | EmbeddingExchange


@dataclass(eq=False)
class _OpenRequest:
    """How far a request has come."""

    reading: asyncio.Task[AnyExchange | Json] | None = None
    held_bytes: int = 0  # Of its body, until that has been read.
    image_bytes: int = 0  # Of its images' base64, which it keeps until it ends.
    queued_for: ServedModel | None = None
    exchange: AnyExchange | None = None


class _Addressed(NamedTuple):
    """A request, the model that it names, and the size of its body without its images."""

    request: AnyRequest
    model: ServedModel
    text_bytes: int


class Intake:
    """Keeps the open requests of all endpoints, from the first byte of a body to the last of its answer."""

    def __init__(
        self,
        catalog: Catalog,
        pool: ModelPool,
        *,
        max_queue: int,
        defaults: Settings,
        access: Access,
        log: RequestLog | None,
    ) -> None:
        self.stopping = False
        self._catalog = catalog
        self._pool = pool
        self._defaults = RequestDefaults(defaults)
        self._access = access
        self._log = log
        self._max_per_model = pool.rows + max_queue
        self._open: set[_OpenRequest] = set()
        # Tokenizing must neither stall the event loop nor take many cores from the models. Large bodies, grammars,
        # images and counts each have a thread of their own, so that plain requests never wait behind them.
        self._small_reader = ThreadPoolExecutor(1, "reader")
        self._large_reader = ThreadPoolExecutor(1, "large-reader")
        self._grammar_reader = ThreadPoolExecutor(1, "grammar-reader")
        self._image_reader = ThreadPoolExecutor(1, "image-reader")
        self._counter = ThreadPoolExecutor(1, "counter")

    def load(self) -> Load:
        """Counts the choices that run and that wait. An open request counts as at least one."""
        running = self._pool.running
        unfinished = 0
        for request in self._open:
            jobs = request.exchange.unfinished_jobs if request.exchange else 0
            unfinished += max(1, jobs)
        return Load(running=running, waiting=max(0, unfinished - running))

    def stop(self) -> None:
        """Ends every open request with an error, and refuses later ones."""
        self.stopping = True
        for request in self._open:
            if request.reading:
                request.reading.cancel()
            if request.exchange:
                request.exchange.abort(_stopping_error())

    async def serve(self, endpoint: Endpoint, http: Request, send: Send) -> None:
        """Admits a request, reads it and answers it."""
        self._access.authorize(http.headers)
        if self.stopping:
            raise _stopping_error()
        unqueued = sum(request.queued_for is None for request in self._open)
        if unqueued >= self._max_per_model + MAX_READING_BEYOND_QUEUE:
            raise ApiError(429, f"the server is reading {unqueued} requests. Try again shortly.", "rate_limit_exceeded")

        request = _OpenRequest()
        request.reading = asyncio.create_task(self._read(endpoint, http, request))  # So that `stop` can cancel it.
        self._open.add(request)
        try:
            await asyncio.wait([request.reading])
            request.held_bytes = 0
            if self.stopping:
                raise _stopping_error()
            outcome = request.reading.result()
            if isinstance(outcome, AnyExchange):
                request.exchange = outcome
                await outcome.respond(http, send)
            else:
                await json_response(outcome)(http.scope, http.receive, send)
        except ClientDisconnect:
            pass
        finally:
            self._open.remove(request)

    async def _read(self, endpoint: Endpoint, http: Request, open_request: _OpenRequest) -> AnyExchange | Json:
        """Receives and checks a body. Returns the exchange that is to run it, or the answer if nothing has to run."""
        content = await self._receive_body(http, open_request)
        reader = self._large_reader if len(content) > _LARGE_BODY_BYTES else self._small_reader
        ignored = IgnoredFields()
        tally = tally_of(http.scope)
        outcome: AnyExchange | Json
        try:
            request, model, text_bytes = await _run_on(reader, partial(self._parse, endpoint, content, ignored, tally))
            if isinstance(request, Count | Tokenization):
                outcome = await _run_on(self._counter, partial(_answer_without_weights, request, model, text_bytes))
            elif isinstance(request, EmbeddingRequest):
                outcome = EmbeddingExchange(self._pool, model, request, tally, endpoint.prompt_field)
                self._enqueue(open_request, model)
            else:
                self._enqueue(open_request, model)
                self._hold_images(open_request, len(content) - text_bytes)
                outcome = await self._prepare(request, model, http, reader)
        except InputError as error:
            raise bad_request(error, endpoint.prompt_field) from error
        if self._log:
            self._log.warn_once(ignored)
        return outcome

    async def _receive_body(self, http: Request, open_request: _OpenRequest) -> bytes:
        declared_bytes = int(http.headers.get("content-length", 0))
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_TIMEOUT_S):
                async for part in http.stream():
                    body += part
                    open_request.held_bytes = len(body)
                    self._check_size(max(declared_bytes, len(body)))
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {BODY_TIMEOUT_S} s. Send it again.") from None
        return bytes(body)

    def _check_size(self, body_bytes: int) -> None:
        """Refuses a body that is too large, either by itself or beside the others that are being read."""
        if body_bytes > MAX_BODY_BYTES:
            message = f"the body is larger than {MAX_BODY_BYTES >> 20} MiB. Send fewer or smaller images, or less text."
            raise ApiError(413, message, "request_too_large")
        if body_bytes > _LARGE_BODY_BYTES and sum(request.held_bytes for request in self._open) > MAX_READING_BYTES:
            message = f"the server is reading {MAX_READING_BYTES >> 20} MiB of bodies. Try again shortly."
            raise ApiError(429, message, "rate_limit_exceeded")

    def _parse(self, endpoint: Endpoint, content: bytes, ignored: IgnoredFields, tally: Tally) -> _Addressed:
        fields = parse_request(content, "the body")
        text_bytes = len(content) - media_bytes(fields)
        if text_bytes > MAX_REQUEST_BYTES:
            message = f"the body has more than {MAX_REQUEST_BYTES >> 20} MiB besides its images. Send a shorter prompt."
            raise ApiError(413, message, "request_too_large")
        name = fields.get("model", self._catalog.default_name)
        if isinstance(name, str):  # An agent may ask for further models unbidden, and the log of its 404 shows which.
            tally.model_name = name
        model = self._catalog.find(name).require_model()
        request = endpoint.read(Post(fields, text_bytes, name, ignored, self._defaults.for_model(model)))
        self._check_kind(request, model)
        return _Addressed(request, model, text_bytes)

    def _check_kind(self, request: AnyRequest, model: ServedModel) -> None:
        """Refuses a text model that is asked for embeddings, and an embedding model that is asked for text."""
        wants_embeddings = isinstance(request, EmbeddingRequest)
        if model.embeds == wants_embeddings:
            return
        cause = "is no embedding model." if wants_embeddings else "is an embedding model, and writes no text."
        suitable = [repr(other.name) for other in self._catalog.models if other.embeds == wants_embeddings]
        way_out = f"Ask for {' or '.join(suitable)}." if suitable else "Start the server with such a model too."
        raise FieldError("model", f"the model {model.name!r} {cause} {way_out}")

    def _enqueue(self, open_request: _OpenRequest, model: ServedModel) -> None:
        """Gives a request a place with its model. Each model has its own queue, so a slow one fills no other's."""
        queued = sum(request.queued_for is model for request in self._open)
        if queued >= self._max_per_model:
            message = f"the server is full, with {queued} requests. Try again shortly, or raise --max-queue."
            raise ApiError(429, message, "rate_limit_exceeded")
        open_request.queued_for = model

    def _hold_images(self, open_request: _OpenRequest, image_bytes: int) -> None:
        """Counts a request's images among those that the server holds, or refuses them."""
        if sum(request.image_bytes for request in self._open) + image_bytes > MAX_OPEN_IMAGE_BYTES:
            message = f"the server holds {MAX_OPEN_IMAGE_BYTES >> 20} MiB of requests' images. Try again shortly."
            raise ApiError(429, message, "rate_limit_exceeded")
        open_request.image_bytes = image_bytes

    async def _prepare(
        self, request: ApiRequest, model: ServedModel, http: Request, reader: ThreadPoolExecutor
    ) -> Exchange:
        """Tokenizes a request's prompts, compiles any grammar, and checks that any images decode."""
        settings = self._defaults.with_answer_format(request.body.settings)
        if any(map(has_images, request.body.prompts)):
            reader = self._image_reader
        elif settings.answer_formats or settings.tools:
            reader = self._grammar_reader
        keys = presented_keys(http.headers)

        def make_exchange() -> Exchange:
            salted = replace(settings, cache_salt=_clients_salt(request, keys))
            settled = replace(request, body=replace(request.body, settings=salted))
            return Exchange(self._pool, model, settled, tally_of(http.scope))

        exchange = await _run_on(reader, make_exchange)
        for check in exchange.image_checks:  # One at a time, so that requests take turns.
            if await http.is_disconnected():
                raise ClientDisconnect
            await _run_on(self._image_reader, check)
        return exchange


@dataclass(frozen=True)
class EndpointApp:
    """An endpoint as an ASGI app. A handler would return before its stream ends, and so could not keep it open."""

    intake: Intake
    endpoint: Endpoint

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.intake.serve(self.endpoint, Request(scope, receive), send)


def _answer_without_weights(request: Count | Tokenization, model: ServedModel, body_bytes: int) -> Json:
    assert model.prompter
    if isinstance(request, Count):
        return request.answer(count_tokens(model.prompter, model.max_length, request.body, body_bytes))
    return request.answer(model.prompter, model.max_length)


def _clients_salt(request: ApiRequest, keys: Sequence[str]) -> str:
    """A cache salt that only the same client's requests have.

    A reused prompt shows in the usage and in the time taken, so one client could otherwise test guesses at another's.
    """
    client = json.dumps([keys, request.users, request.body.settings.cache_salt])
    return hashlib.sha256(client.encode()).hexdigest()


async def _run_on(reader: ThreadPoolExecutor, work: Callable[[], Returned]) -> Returned:
    return await asyncio.wrap_future(reader.submit(work))


def _stopping_error() -> ApiError:
    return ApiError(503, "the server is shutting down. Send the request again once it is back.", "server_shutting_down")
