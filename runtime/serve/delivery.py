"""Sends an answer no faster than its client reads, and gives up on a client that has stopped reading."""

import asyncio
import json
import logging
from collections.abc import Callable, Mapping

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Message, Send

from orbitquant.runtime.support.structure_checks import Json

READ_TIMEOUT_S = 300
_PIECE_BYTES = 64 << 10

_log = logging.getLogger("uvicorn.error")


def json_response(content: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """A response of JSON in ASCII. An error may quote half a surrogate pair, which UTF-8 cannot encode."""
    return Response(json.dumps(content), status, headers, "application/json")


async def deliver(send: Send, message: Message) -> None:
    """Sends an ASGI message. A long body goes in pieces, since the server would buffer any amount in one call."""
    body = message.get("body", b"")
    if len(body) <= _PIECE_BYTES:
        await _send_in_time(send, message)
        return
    for start in range(0, len(body), _PIECE_BYTES):
        await _send_in_time(send, {**message, "body": body[start : start + _PIECE_BYTES], "more_body": True})
    await _send_in_time(send, {**message, "body": b""})


async def on_disconnect(http: Request, abort: Callable[[ClientDisconnect], object]) -> None:
    """Waits until the client of a request whose body has been read leaves, and then calls `abort`."""
    while (await http.receive())["type"] != "http.disconnect":
        pass
    abort(ClientDisconnect())


async def _send_in_time(send: Send, message: Message) -> None:
    try:
        async with asyncio.timeout(READ_TIMEOUT_S):
            await send(message)
    except TimeoutError:
        _log.warning("A client has not read its answer for %s s, so its request is dropped.", READ_TIMEOUT_S)
        raise ClientDisconnect from None
