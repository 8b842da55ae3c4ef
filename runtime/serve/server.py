"""Uvicorn's server, made to stop promptly, and to stop by itself when no model can run any more."""

import asyncio
import logging
import socket
from typing import Any

import uvicorn
from fastapi import FastAPI

GRACE_S = 2  # How long clients have to read their last answers.
_LOG_GRACE_S = 0.2

# A client that offers to upgrade its connection is answered in HTTP/1.1, which deserves no warning.
_UPGRADE_WARNINGS = ("Unsupported upgrade request", "No supported WebSocket library")
logging.getLogger("uvicorn.error").addFilter(lambda record: not str(record.msg).startswith(_UPGRADE_WARNINGS))


class Server(uvicorn.Server):
    """Serves an app from `create_app`, until a signal comes or its pool of models has failed."""

    def __init__(self, app: FastAPI, *, closing_timeout_s: float, **logging_options: Any) -> None:
        """`closing_timeout_s` is how long the end may wait for the models to close."""
        # Uvicorn prefers httptools where that is installed, but it loses the body of a request that offers an upgrade
        # to HTTP/2, as Java's HttpClient does.
        super().__init__(uvicorn.Config(app, http="h11", ws="none", lifespan="off", **logging_options))
        self._intake = app.state.intake
        self._pool = app.state.pool
        self._log = app.state.log
        self._closing_timeout_s = closing_timeout_s

    async def main_loop(self) -> None:
        """Serves until it is time to shut down."""
        first_load = asyncio.create_task(self._pool.load_lone_model())
        await super().main_loop()
        first_load.cancel()

    async def on_tick(self, counter: int) -> bool:
        """Whether to shut down. Uvicorn asks ten times a second."""
        return await super().on_tick(counter) or self._pool.failure is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Ends the open requests with an error, drops the clients that have not read it in time, and closes the models."""
        self._intake.stop()
        asyncio.get_running_loop().call_later(GRACE_S, self._drop_connections)
        await super().shutdown(sockets)
        await self._pool.close(0 if self.force_exit else self._closing_timeout_s)
        if self._log:
            self._log.drain(_LOG_GRACE_S)

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
