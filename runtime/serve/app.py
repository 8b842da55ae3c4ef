"""The HTTP routes."""

from dataclasses import asdict

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException

from orbitquant.runtime.serve.access import Access
from orbitquant.runtime.serve.catalog import Catalog
from orbitquant.runtime.serve.delivery import json_response
from orbitquant.runtime.serve.errors import ApiError
from orbitquant.runtime.serve.intake import EndpointApp, Intake
from orbitquant.runtime.serve.monitor import Monitor, tally_of
from orbitquant.runtime.serve.pool import ModelPool
from orbitquant.runtime.serve.protocols import ENDPOINTS, error_body
from orbitquant.runtime.serve.request_log import RequestLog
from orbitquant.runtime.support.options import Settings

_POST_ROUTES = [endpoint.path for endpoint in ENDPOINTS]
_GET_ROUTES = ("/v1/models", "/health", "/metrics")
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def create_app(
    catalog: Catalog,
    pool: ModelPool,
    *,
    max_queue: int,
    defaults: Settings | None = None,
    access: Access | None = None,
    log: RequestLog | None = None,
) -> FastAPI:
    """Makes the app that serves a catalog's models from a pool. By default it is for local programs, without a key."""
    access = access or Access()
    intake = Intake(catalog, pool, max_queue=max_queue, defaults=defaults or Settings(), access=access, log=log)
    monitor = Monitor((*_POST_ROUTES, *_GET_ROUTES), intake.load, log)
    app = FastAPI(openapi_url=None)
    app.state.intake = intake
    app.state.pool = pool
    app.state.log = log

    # A request passes through these from the last to the first.
    if access.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )
    app.add_middleware(access.middleware)
    app.add_middleware(monitor.middleware)

    for endpoint in ENDPOINTS:
        # FastAPI's annotation asks for a handler, but any ASGI app will do.
        app.add_route(endpoint.path, EndpointApp(intake, endpoint), methods=["POST"])  # type: ignore[arg-type]

    @app.get("/v1/models")
    async def list_models(request: Request) -> Response:
        access.authorize(request.headers)
        return json_response(catalog.page())

    @app.get("/v1/models/{asked:path}")
    async def retrieve_model(request: Request, asked: str) -> Response:
        access.authorize(request.headers)
        return json_response(catalog.card(catalog.find(asked), asked))

    @app.get("/health")
    async def health() -> Response:
        load = asdict(intake.load())
        if pool.failure:
            return json_response({"status": "failed", **load}, 503)
        if intake.stopping:
            return json_response({"status": "stopping", **load}, 503)
        return json_response({"status": "ok", **load})

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        access.authorize(request.headers)
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(monitor.registry), media_type=media_type)

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        tally_of(request.scope).note_error(error)
        return json_response(error_body(request.scope["path"], error), error.status, _ERROR_HEADERS.get(error.status))

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}. The routes are POST {', '.join(_POST_ROUTES)}, and GET {', '.join(_GET_ROUTES)}."
        body = error_body(request.scope["path"], ApiError(error.status_code, message))
        return json_response(body, error.status_code, error.headers)

    return app
