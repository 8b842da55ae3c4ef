"""Counts requests for Prometheus, and logs a line for each. Neither holds a prompt, a reply or a key."""

import time
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, field
from urllib.parse import quote

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from orbitquant.runtime.serve.errors import ApiError
from orbitquant.runtime.serve.protocols.interface import Usage
from orbitquant.runtime.serve.redaction import redacted_message
from orbitquant.runtime.serve.request_log import RequestLog
from orbitquant.runtime.support.structure_checks import Json

_CLIENT_LEFT = 499  # As nginx logs it.
_POLLED_ROUTES = ("/health", "/metrics")
_MODELS_ROUTE = "/v1/models"  # The only one with paths below it.
_OTHER_ROUTE = "other"
_METHODS = ("GET", "POST", "PUT", "DELETE", "OPTIONS", "HEAD")
_LONGEST_NAME = 100  # Of a path or a field in the log.
_BUCKETS_S = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
_COUNTER_MEANINGS = {
    "prompt_tokens": "Tokens of prompts, cached ones included.",
    "cached_tokens": "Tokens of prompts that were not computed again.",
    "completion_tokens": "Tokens of finished choices.",
    "steps": "Decode steps of finished choices.",
}


@dataclass(frozen=True)
class Load:
    """How many choices have a row in the decode step, and how many wait for one."""

    running: int
    waiting: int


@dataclass
class Tally:
    """What one request has cost, and how it has ended. Times are by time.monotonic."""

    began_at: float = field(default_factory=time.monotonic)
    first_token_at: float = 0.0
    status: int = 0
    usage: Usage = field(default_factory=Usage)
    steps: int = 0
    finish_reasons: list[str] = field(default_factory=list)
    model_name: str | None = None
    error_details: str = ""  # For the log.

    def note_error(self, error: ApiError) -> None:
        """Keeps an error's status and cause. A stream has begun with a 200, which the log should not show."""
        self.status = error.status
        details = {"code": error.code, "field": error.field, "tokens": error.tokens, "limit": error.limit}
        words = [f"{name}={_printable(str(value))}" for name, value in details.items() if value is not None]
        if error.status == 400:
            words.append(f"reason: {redacted_message(error)}")
        self.error_details = " ".join(words)


def tally_of(scope: Scope) -> Tally:
    """The tally that the monitor's middleware has given a request."""
    tally: Tally = scope["tally"]
    return tally


class Monitor:
    """Keeps the server's metrics in `registry`, and adds a line to the log whenever a request ends."""

    def __init__(self, routes: Collection[str], load: Callable[[], Load], log: RequestLog | None) -> None:
        self._routes = routes
        self._log = log
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)

        common: Json = {"namespace": "orbitquant", "registry": self.registry}
        self._requests = Counter("requests", "Requests that have ended.", ("route", "status"), **common)
        self._counters = {name: Counter(name, meaning, **common) for name, meaning in _COUNTER_MEANINGS.items()}
        timed: Json = common | {"unit": "seconds", "buckets": _BUCKETS_S}
        self._first_token = Histogram("time_to_first_token", "From a request's arrival.", **timed)
        self._duration = Histogram("request_duration", "Of the requests that reached the model.", **timed)
        Gauge("requests_running", "Choices that have a row.", **common).set_function(lambda: load().running)
        Gauge("requests_waiting", "Choices that wait for one.", **common).set_function(lambda: load().waiting)

    def middleware(self, app: ASGIApp) -> ASGIApp:
        """Gives each request a tally, and records that when the request ends."""

        async def watched(scope: Scope, receive: Receive, send: Send) -> None:
            tally = Tally()
            scope["tally"] = tally
            if scope["type"] != "http" or scope["path"] in _POLLED_ROUTES:
                await app(scope, receive, send)
                return
            is_sent_whole = False

            async def watched_send(message: Message) -> None:
                nonlocal is_sent_whole
                tally.status = message.get("status", tally.status)
                is_sent_whole = message["type"] == "http.response.body" and not message.get("more_body")
                await send(message)

            try:
                await app(scope, receive, watched_send)
                if not is_sent_whole:
                    tally.status = _CLIENT_LEFT
            except Exception:
                tally.status = 500
                raise
            finally:
                self._record(scope, tally)

        return watched

    def _route_of(self, path: str) -> str:
        """A path's label in the metrics. A client chooses the path, so only the known ones get their own."""
        if path in self._routes:
            return path
        if path.startswith(f"{_MODELS_ROUTE}/"):
            return _MODELS_ROUTE
        return _OTHER_ROUTE

    def _record(self, scope: Scope, tally: Tally) -> None:
        path = _printable(scope["path"])
        method = scope["method"] if scope["method"] in _METHODS else "OTHER"
        duration_s = time.monotonic() - tally.began_at

        self._requests.labels(self._route_of(scope["path"]), tally.status).inc()
        line = f"{time.strftime('%Y-%m-%dT%H:%M:%S%z')} {method} {path} {tally.status} seconds={duration_s:.3f}"
        if tally.model_name:
            line += f" model={_printable(tally.model_name)}"
        if tally.usage.prompt_tokens:
            self._duration.observe(duration_s)
            counts = asdict(tally.usage) | {"steps": tally.steps}
            for name, counter in self._counters.items():
                counter.inc(counts[name])
                line += f" {name}={counts[name]}"
        if tally.first_token_at:
            first_token_s = tally.first_token_at - tally.began_at
            self._first_token.observe(first_token_s)
            line += f" first_token_seconds={first_token_s:.3f}"
        if tally.finish_reasons:
            line += f" finish={','.join(sorted(set(tally.finish_reasons)))}"
        if tally.error_details:
            line += f" {tally.error_details}"
        if self._log:
            self._log.add(line)


def _printable(name: str) -> str:
    """A name as one short word of ASCII, with which a client can neither forge a line of the log nor flood it."""
    return quote(name, safe="/[]:@", errors="backslashreplace")[:_LONGEST_NAME]
