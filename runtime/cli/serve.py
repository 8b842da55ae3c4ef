"""`orbitquant serve`"""

import ipaddress
import math
import os
import re
import signal
import socket
from itertools import zip_longest
from typing import TYPE_CHECKING, Annotated, NoReturn

from rich.console import Console
from typer import Argument, Option

from orbitquant.errors import InputError, one_line
from orbitquant.kernels.limits import MAX_DECODE_ROWS
from orbitquant.runtime.cli.flags import Rows, load_flags, sampling_flags, with_flags
from orbitquant.runtime.cli.output import note
from orbitquant.runtime.support.extras import require_extra
from orbitquant.runtime.support.options import DEFAULT_MODEL, LoadOptions, Settings

if TYPE_CHECKING:
    from orbitquant.runtime.serve.catalog import Catalog

MAX_MODELS = 16
_DISK_CACHE_TIMEOUT_S = 20  # How long the end waits for prompts that have yet to be written.


@with_flags(options=load_flags, defaults=sampling_flags)
def serve(
    options: LoadOptions,
    defaults: Settings,
    models: Annotated[
        list[str] | None,
        Argument(metavar="MODEL...", help=f"Models' folders or Hugging Face ids; by default {DEFAULT_MODEL}."),
    ] = None,
    model: Annotated[list[str] | None, Option("--model", "-m", help="One more MODEL. Several may be given.")] = None,
    name: Annotated[
        list[str] | None, Option(help="What clients call a model. The first is for the first model, and so on.")
    ] = None,
    idle_unload: Annotated[
        float | None, Option(metavar="SECONDS", help="Unload a model that has had no request for so long.")
    ] = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        Option(help="Demand this key, by default $ORBITQUANT_API_KEY. Several may be given, one a client."),
    ] = None,
    rows: Rows = MAX_DECODE_ROWS,
    max_queue: Annotated[int, Option(min=0, help="Requests that may wait for each model; more get a 429.")] = 128,
    allow_origin: Annotated[
        list[str] | None, Option(help="Let web pages of this origin call the server; * is any. Several may be given.")
    ] = None,
) -> None:
    """Serve text and embedding models through OpenAI's and Anthropic's HTTP interfaces."""
    require_extra("serve", "fastapi", "prometheus_client", "uvicorn")
    given_models = [*(models or ()), *(model or ())] or [DEFAULT_MODEL]
    _check_models(given_models, options)
    names_by_model = _names_by_model(given_models, name or [])
    if idle_unload is not None and not 0 <= idle_unload < math.inf:
        raise InputError(f"--idle-unload is {idle_unload}; it must be a number of seconds, from 0 up.")
    api_keys = _checked_keys(api_key)
    origins = list(map(_checked_origin, allow_origin or ()))

    from orbitquant.runtime.serve.access import Access
    from orbitquant.runtime.serve.app import create_app
    from orbitquant.runtime.serve.catalog import open_catalog
    from orbitquant.runtime.serve.pool import ModelPool
    from orbitquant.runtime.serve.request_log import RequestLog
    from orbitquant.runtime.serve.server import Server

    with _listen(host, port) as listener:
        catalog = open_catalog(names_by_model, options)
        address, port = listener.getsockname()[:2]
        is_loopback = ipaddress.ip_address(address).is_loopback
        access = Access(api_keys=api_keys, origins=origins, host=host, is_loopback=is_loopback)
        log = RequestLog(note)
        pool = ModelPool(catalog.models, rows=rows, idle_unload_s=idle_unload, log=log)
        app = create_app(catalog, pool, max_queue=max_queue, defaults=defaults, access=access, log=log)

        signal.signal(signal.SIGINT, lambda *_: _exit_at_once(130))  # The server passes it on when it has shut down.
        _announce(catalog, address, port)
        if not api_keys and not is_loopback:
            note(f"warning: anyone who can reach {address} can use this server. Set --api-key.")
        closing_timeout_s = _DISK_CACHE_TIMEOUT_S if options.disk_cache else 0
        Server(app, closing_timeout_s=closing_timeout_s, log_level="warning").run([listener])
        if pool.failure:
            note(f"error: {pool.failure}")
            _exit_at_once(1)
        _exit_at_once(0)


def _exit_at_once(status: int) -> NoReturn:
    """Ends the process without waiting for its threads. A prefill, a load or a broken device can hold one for long."""
    try:
        Console(stderr=True).show_cursor()  # The progress bar of a load may have hidden it.
    finally:
        os._exit(status)


def _check_models(models: list[str], options: LoadOptions) -> None:
    """Refuses too many models, and a flag that could be meant for any one of several."""
    if len(models) > MAX_MODELS:
        raise InputError(f"there are {len(models)} models, and a server takes up to {MAX_MODELS}. Start a second one.")
    if len(models) == 1:
        return
    if options.adapter is not None:
        raise InputError("--adapter is for one model, and there are several. Give the adapter itself as a model.")
    if options.revision is not None:
        raise InputError("--revision is for one model, and there are several. Give that revision's folder as a model.")


def _names_by_model(models: list[str], further_names: list[str]) -> dict[str, list[str]]:
    """All that clients may call each model, beginning with the name that it is listed under."""
    if len(further_names) > len(models):
        raise InputError(f"there are {len(further_names)} of --name for {len(models)} model(s). Give one for each.")
    names_by_model = {}
    taken: set[str] = set()
    for model, further_name in zip_longest(models, further_names):
        names = [further_name, model] if further_name else [model]
        for name in names:
            if name in taken:
                raise InputError(f"{name} is given twice. Give each model once, and each --name to one model.")
        taken.update(names)
        names_by_model[model] = names
    return names_by_model


def _announce(catalog: "Catalog", address: str, port: int) -> None:
    """Prints the first line, and a warning for each model that has not opened. Scripts take its last word as the URL."""
    models = ", ".join(f"{model.name} ({model.max_length} tokens)" for model in catalog.models)
    url_host = f"[{address}]" if ":" in address else address
    note(f"Serving {models} at http://{url_host}:{port}/v1")
    for listing in catalog.listings:
        if listing.model is None:
            note(f"warning: {listing.names[0]} cannot be loaded: {listing.complaint}")


def _checked_keys(given: list[str] | None) -> list[str]:
    """The keys that the flags give, or else those in the environment, where spaces separate them."""
    keys = given or []
    from_environment = os.environ.get("ORBITQUANT_API_KEY")
    if not keys and from_environment:
        keys = from_environment.split() or [from_environment]  # A blank value is refused, not taken for no key.
    if not all(re.fullmatch(r"[!-~]+", key) for key in keys):
        raise InputError("the API key must be printable ASCII without spaces, and not empty. Choose another.")
    return keys


def _checked_origin(given: str) -> str:
    """Spells an origin as a browser sends it: in lower case, and without a final slash or a default port."""
    if given in ("*", "file://"):  # Desktop apps that are built on a browser send the latter.
        return given
    origin = given.lower().removesuffix("/")
    if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[\w.:\[\]-]+", origin):
        raise InputError(f"--allow-origin is {given!r}; it must be *, or an origin such as http://localhost:3000.")
    if origin.startswith("http://"):
        return origin.removesuffix(":80")
    if origin.startswith("https://"):
        return origin.removesuffix(":443")
    return origin


def _listen(host: str, port: int) -> socket.socket:
    """Opens the listening socket. It is called before any model is opened, so a port in use is reported at once."""
    if not host:  # To a socket that means every interface; here it is more likely an unset shell variable.
        raise InputError("--host is empty. Give an address, such as 127.0.0.1, or 0.0.0.0 for every interface.")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise InputError(f"cannot listen on {host}:{port} ({one_line(error)}). Change --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Else a token can wait 40 ms for an ACK.
    return listener
