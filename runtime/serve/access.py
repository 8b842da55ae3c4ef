"""Who may use the server: which API keys, which web pages, and under which host names."""

import ipaddress
import reprlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from orbitquant.runtime.serve.delivery import json_response
from orbitquant.runtime.serve.errors import ApiError
from orbitquant.runtime.serve.protocols import error_body

# Containers reach their host under the last two. Nobody can register any of these names.
_LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")
_OTHER_KEY_HEADERS = ("x-api-key", "api-key")  # Where Anthropic's and Azure's clients put their key.


@dataclass(frozen=True, kw_only=True)
class Access:
    """The rules that `serve`'s flags set."""

    api_keys: Sequence[str] = ()  # With none, no key is demanded.
    origins: Sequence[str] = ()  # Of the web pages that may call the server. "*" is any.
    host: str = "localhost"  # The name or address that the server was told to listen on.
    is_loopback: bool = True  # Whether only this machine can reach that.

    def authorize(self, headers: Headers) -> None:
        """Raises a 401 unless the request has one of the keys."""
        if not self.api_keys:
            return
        for given in (_bearer_token(headers), headers.get("x-api-key", "")):
            if any(secrets.compare_digest(given.encode(), key.encode()) for key in self.api_keys):
                return
        message = "the API key is missing or wrong. Send `Authorization: Bearer KEY` or `x-api-key: KEY`."
        raise ApiError(401, message, "invalid_api_key")

    def middleware(self, app: ASGIApp) -> ASGIApp:
        """Answers 403, on every route, to what a web page may have sent without the user's consent."""

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            headers = Headers(scope=scope)
            try:
                self._check_host(headers)
                self._check_origin(headers)
            except ApiError as error:
                await json_response(error_body(scope["path"], error), error.status)(scope, receive, send)
            else:
                await app(scope, receive, send)

        return guarded

    def _check_host(self, headers: Headers) -> None:
        """Refuses a host name that is not this machine's, unless a key protects the server.

        A site can point its own name at 127.0.0.1, and a browser then takes this server for a part of that site.
        """
        host = headers.get("host")
        if self.api_keys or not self.is_loopback or not host:  # A browser always sends a host.
            return
        name = _host_name(f"//{host}")
        is_allowed = bool(name) and name in map(_host_name, self.origins)
        if not is_allowed and not self._is_local(name):
            message = (
                f"the host {reprlib.repr(host)} is not a name of this machine. Call the server as localhost, "
                "or start it with --api-key, or with --allow-origin for that host."
            )
            raise ApiError(403, message, "host_not_allowed")

    def _check_origin(self, headers: Headers) -> None:
        """Refuses a web page that is not allowed. CORS would only hide the answer, while the request still ran."""
        for origin in headers.getlist("origin"):
            if "*" in self.origins or origin in self.origins or self._is_own_origin(origin, headers.get("host")):
                continue
            message = f"web pages of {reprlib.repr(origin)} may not call this server. Start it with --allow-origin."
            raise ApiError(403, message, "origin_not_allowed")

    def _is_own_origin(self, origin: str, host: str | None) -> bool:
        """Whether the origin is the server's own address, as for a page behind the same proxy.

        Without a key only a local name counts, since any other may be a site's that points here.
        """
        if origin not in (f"http://{host}", f"https://{host}"):
            return False
        return bool(self.api_keys) or self._is_local(_host_name(origin))

    def _is_local(self, name: str) -> bool:
        if name in _LOCAL_NAMES or name.endswith(".localhost") or name == self.host.lower():
            return True
        try:
            address = ipaddress.ip_address(name)
        except ValueError:
            return False
        return address.is_loopback or address.is_unspecified


def presented_keys(headers: Headers) -> list[str]:
    """The credentials of a request, whether or not the server checks them. They tell one client from another."""
    authorization = _bearer_token(headers) or headers.get("authorization", "")
    keys = {authorization, *(headers.get(name, "") for name in _OTHER_KEY_HEADERS)}
    return sorted(keys - {""})  # A key stands for the same client in any of the headers.


def _bearer_token(headers: Headers) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token if scheme.lower() == "bearer" else ""


def _host_name(url: str) -> str:
    """A URL's host in lower case, without its port, IPv6's brackets or a final dot. Empty if it is malformed."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return ""
    if parts.username is not None or parts.path:
        return ""
    return (parts.hostname or "").removesuffix(".")
