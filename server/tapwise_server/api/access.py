"""Who may call: the holder of the token or, with none set, programs on this machine but no web page."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tapwise_server.api.errors import answer

_OPEN = ("/v2/health/live", "/v2/health/ready")


class Access:
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        guarded = scope["type"] == "http" and scope["path"] not in _OPEN
        refusal = self._refusal(Headers(scope=scope)) if guarded else None
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, headers: Headers) -> Response | None:
        if self._token is not None:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() == "bearer" and hmac.compare_digest(
                given.strip().encode(), self._token.encode()
            ):
                return None
            message = "this server needs its token: send `Authorization: Bearer TOKEN`, or pass --token"
            return answer(401, message, {"WWW-Authenticate": "Bearer"})
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if not _is_loopback(host):  # a page whose own name was pointed at this machine
            return answer(
                403, f"without a token, the Host must be localhost or a loopback address, got {host!r}"
            )
        if origin not in (None, f"http://{host}"):
            return answer(
                403, f"without a token, no web page may call this server; got the Origin {origin!r}"
            )
        return None


def _is_loopback(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
