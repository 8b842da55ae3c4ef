"""The HTTP routes, their limits, and the life of one request from its body to its last chunk."""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from orbitquant.errors import ContextLengthError, InputError, NumericalError, one_line
from orbitquant.runtime.serve.model_thread import ModelThread
from orbitquant.runtime.serve.protocol import ApiError, ApiRequest, check_model, read_call
from orbitquant.runtime.text.fields import MAX_REQUEST_BYTES, FieldError, abridged
from orbitquant.runtime.text.openai_body import CHAT_ROUTE, COMPLETIONS_ROUTE, Json
from orbitquant.runtime.text.reply import Event, Reply, Result

BODY_TIMEOUT_S = 60
_LARGE_BODY_BYTES = 64 << 10
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_log = logging.getLogger("uvicorn.error")


def create_app(thread: ModelThread, name: str, *, max_queue: int, api_key: str | None = None) -> FastAPI:
    app = FastAPI(openapi_url=None)
    completions = app.state.completions = Completions(thread, name, max_queue, api_key)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "orbitquant"}
    for path in (CHAT_ROUTE, COMPLETIONS_ROUTE):
        app.add_route(path, completions, methods=["POST"])  # type: ignore[arg-type]  # Any ASGI app will do.

    @app.get("/v1/models")
    async def list_models(request: Request) -> Response:
        _authorize(request, api_key)
        return _json({"object": "list", "data": [card]})

    @app.get("/v1/models/{asked:path}")
    async def retrieve_model(request: Request, asked: str) -> Response:
        _authorize(request, api_key)
        check_model(asked, name)
        return _json(card)

    @app.get("/health")
    async def health() -> Response:
        running = len(thread.model.scheduler.running)
        status = "failed" if thread.failure else "stopping" if completions.stopping else "ok"
        counts = {"running": running, "waiting": max(0, completions.open_requests - running)}
        return _json({"status": status, **counts}, 200 if status == "ok" else 503)

    @app.exception_handler(ApiError)
    async def refuse(_: Request, error: ApiError) -> Response:
        return _json(error.body, error.status, _ERROR_HEADERS.get(error.status))

    @app.exception_handler(HTTPException)
    async def refuse_route(_: Request, error: HTTPException) -> Response:
        routes = f"POST {CHAT_ROUTE} and {COMPLETIONS_ROUTE}, and GET /v1/models and /health"
        message = f"{error.detail}. The routes are {routes}."
        return _json(ApiError(error.status_code, message).body, error.status_code, error.headers)

    return app


class Completions:
    """Serves both completion routes.

    It is an ASGI app rather than a handler, so that one `finally` spans a request even while it streams.
    """

    def __init__(self, thread: ModelThread, name: str, max_queue: int, api_key: str | None) -> None:
        self._thread, self._name, self._api_key = thread, name, api_key
        self._most_open = thread.model.scheduler.rows + max_queue
        self._open: dict[asyncio.Queue[Event], asyncio.Task[tuple[ApiRequest, Reply]]] = {}  # Events and reading task.
        self.stopping = False
        # Tokenizing must neither stall the event loop nor take many cores from the model. Large bodies have a thread
        # of their own, so that small ones never wait behind them.
        self._small_reader, self._large_reader = ThreadPoolExecutor(1, "reader"), ThreadPoolExecutor(1, "large-reader")

    @property
    def open_requests(self) -> int:
        return len(self._open)

    def stop(self) -> None:
        """Ends every open request with an error, and refuses later ones."""
        self.stopping = True
        for events, reading in self._open.items():
            reading.cancel()
            events.put_nowait(_stopping_error())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        _authorize(request, self._api_key)
        if self.stopping:
            raise _stopping_error()
        if self.open_requests >= self._most_open:
            message = f"the server is full, with {self._most_open} requests. Try again shortly, or raise --max-queue."
            raise ApiError(429, message, "rate_limit_exceeded")
        events = asyncio.Queue[Event]()
        reading = self._open[events] = asyncio.create_task(self._read(request))
        try:
            await asyncio.wait([reading])
            if self.stopping:
                raise _stopping_error()
            await self._answer(*reading.result(), events, request, send)
        except ClientDisconnect:
            pass
        finally:
            del self._open[events]

    async def _read(self, request: Request) -> tuple[ApiRequest, Reply]:
        body, chat = await _receive_body(request), request.scope["path"].endswith(CHAT_ROUTE)
        reader = self._large_reader if len(body) > _LARGE_BODY_BYTES else self._small_reader
        return await asyncio.wrap_future(reader.submit(self._prepare, body, chat))

    def _prepare(self, body: bytes, chat: bool) -> tuple[ApiRequest, Reply]:
        try:
            call = read_call(body, self._name, chat=chat)
            return call, self._thread.model.begin_reply(call.prompt, call.settings)
        except ContextLengthError as error:
            raise ApiError(400, abridged(error), "context_length_exceeded", "messages" if chat else "prompt") from None
        except InputError as error:
            raise ApiError(400, abridged(error), param=error.field if isinstance(error, FieldError) else None) from None

    async def _answer(
        self, call: ApiRequest, reply: Reply, events: asyncio.Queue[Event], request: Request, send: Send
    ) -> None:
        loop = asyncio.get_running_loop()

        def listener(event: Event) -> None:
            if _is_unexpected(event):
                self._thread.check_model()
            if not ticket.cancelled and (call.stream or not isinstance(event, str)):
                loop.call_soon_threadsafe(events.put_nowait, event)

        async def watch_for_disconnect() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            events.put_nowait(ClientDisconnect())

        ticket = reply.generation(listener)
        self._thread.submit(ticket)
        watcher = asyncio.create_task(watch_for_disconnect())
        try:
            response = _stream(call, events) if call.stream else _json(call.answer(_outcome(await events.get())))
            await response(request.scope, request.receive, send)
        finally:
            ticket.cancelled = True
            watcher.cancel()


def _authorize(request: Request, api_key: str | None) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if api_key and not (scheme.lower() == "bearer" and secrets.compare_digest(given.encode(), api_key.encode())):
        raise ApiError(401, "the API key is missing or wrong. Send `Authorization: Bearer KEY`.", "invalid_api_key")


async def _receive_body(request: Request) -> bytes:
    body, declared = bytearray(), int(request.headers.get("content-length", 0))
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for part in request.stream():
                body += part
                if max(declared, len(body)) > MAX_REQUEST_BYTES:
                    message = f"the body is larger than {MAX_REQUEST_BYTES >> 20} MiB. Send a shorter prompt."
                    raise ApiError(413, message, "request_too_large")
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {BODY_TIMEOUT_S} s. Send it again.") from None
    return bytes(body)


def _stopping_error() -> ApiError:
    return ApiError(503, "the server is shutting down. Send the request again once it is back.", "server_shutting_down")


def _is_unexpected(event: Event) -> bool:
    return isinstance(event, BaseException) and not isinstance(event, InputError | NumericalError)


def _outcome(event: Event) -> Result:
    """Returns the result that ends a request, or raises the error that its client should get."""
    if isinstance(event, Result):
        return event
    if isinstance(event, ClientDisconnect | ApiError):
        raise event
    assert isinstance(event, BaseException)
    _log.error("A request failed: %s", event, exc_info=event if _is_unexpected(event) else None)
    raise ApiError(503 if isinstance(event, InputError) else 500, one_line(event))


def _stream(call: ApiRequest, events: asyncio.Queue[Event]) -> Response:
    async def lines() -> AsyncIterator[str]:
        yield _data(*call.opening_chunks())
        while isinstance(event := await events.get(), str):
            yield _data(call.chunk(event))
        try:
            yield _data(*call.closing_chunks(_outcome(event))) + "data: [DONE]\n\n"
        except ApiError as error:  # The HTTP status is already sent. OpenAI's clients raise on such a chunk.
            yield _data(error.body)

    return StreamingResponse(lines(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})


def _data(*chunks: Json) -> str:
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)


def _json(content: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """A JSON response. It is ASCII, since an error may quote half a surrogate pair, which UTF-8 cannot encode."""
    return Response(json.dumps(content), status, headers, "application/json")
