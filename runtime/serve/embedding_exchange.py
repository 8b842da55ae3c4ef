"""Runs one request for embeddings on its model's thread."""

import asyncio
from collections.abc import Iterator
from functools import partial

import torch
from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Send

from orbitquant.errors import InputError
from orbitquant.runtime.serve.delivery import deliver, json_response, on_disconnect
from orbitquant.runtime.serve.embedding_thread import EmbeddingThread
from orbitquant.runtime.serve.errors import ApiError, bad_request, server_error
from orbitquant.runtime.serve.monitor import Tally
from orbitquant.runtime.serve.pool import Lease, ModelPool
from orbitquant.runtime.serve.protocols.interface import EmbeddingRequest
from orbitquant.runtime.serve.served_model import ServedModel

_TOKENS_PER_TURN = 4096  # Between two turns, other requests run and a client that has left is dropped.
_PLANNED_TOKENS = 2048  # Loading makes room for a text of so many tokens. Texts are cut into shorter chunks for search.


class EmbeddingExchange:
    """One request for embeddings, and its answer."""

    unfinished_jobs = 1

    def __init__(
        self, pool: ModelPool, model: ServedModel, request: EmbeddingRequest, tally: Tally, input_field: str
    ) -> None:
        """`input_field` is the field that an error names if an input is at fault."""
        self._pool = pool
        self._request = request
        self._tally = tally
        self._input_field = input_field
        self._lease = Lease(model, min(model.max_length, _PLANNED_TOKENS), self.abort)
        self._outcomes = asyncio.Queue[Response | Exception]()  # Only the first counts.

    def abort(self, error: ApiError | ClientDisconnect) -> None:
        """Ends the answer with this error. Call it on the event loop."""
        self._outcomes.put_nowait(error)

    async def respond(self, http: Request, send: Send) -> None:
        """Runs the request and sends its answer."""
        watcher = asyncio.create_task(on_disconnect(http, self.abort))
        work = asyncio.create_task(self._work())
        try:
            outcome = await self._outcomes.get()
        finally:
            watcher.cancel()
            work.cancel()
            self._pool.release(self._lease)
        if isinstance(outcome, Exception):
            raise outcome
        await outcome(http.scope, http.receive, partial(deliver, send))

    async def _work(self) -> None:
        try:
            self._outcomes.put_nowait(await self._embed())
        except ApiError as error:
            self.abort(error)
        except InputError as error:
            self.abort(bad_request(error, self._input_field))
        except Exception as error:  # noqa: BLE001 (the client gets it)
            self.abort(server_error(error))

    async def _embed(self) -> Response:
        thread = await self._pool.acquire(self._lease)
        assert isinstance(thread, EmbeddingThread)
        model = thread.model
        ids = await thread.run(partial(model.encode, self._request.inputs))
        tokens = sum(map(len, ids))
        self._tally.usage.prompt_tokens = tokens

        vectors = []
        for turn in _turns(ids):
            vectors.append(await thread.run(partial(model.embed_ids, turn, self._request.dimensions)))
        return await thread.run(lambda: json_response(self._request.answer(torch.cat(vectors), tokens)))


def _turns(texts: list[list[int]]) -> Iterator[list[list[int]]]:
    """Splits the texts' ids into the runs that are embedded in one turn. A longer text gets a turn of its own."""
    turn: list[list[int]] = []
    tokens = 0
    for ids in texts:
        if turn and tokens + len(ids) > _TOKENS_PER_TURN:
            yield turn
            turn = []
            tokens = 0
        turn.append(ids)
        tokens += len(ids)
    yield turn
