"""Who may call: holders of a token or, while there is none, programs on this machine but no web page."""

import ipaddress
import re
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.types import Scope

from tapwise_server.api.transport.exchange import Exchange
from tapwise_server.errors import ForbiddenError, UnauthorizedError
from tapwise_server.jobs.services import Services
from tapwise_server.serving.lookups import Lookups
from tapwise_server.store.tokens import Token, digest_of, own_secret

ANYONE, ANY_TOKEN = "anyone", "any"
_CALLER = "tapwise.token"
_RULES = [
    (method, re.compile(path), scope)
    for method, path, scope in (
        ("POST", r"/v2/models/.*/infer", "infer"),
        ("GET", r"/v2/health/(live|ready)|/docs|/docs/static/[^/]+|/openapi\.json", ANYONE),
        ("GET", r"/|/console/[^/]+", ANYONE),
        ("POST", r"/v2/models/.*/backward", "train"),
        ("GET", r"/api/v1/models/[^/]+/versions/[^/]+/(weights|bundle|scores)", "train"),
        ("GET", r"/v2(/.*)?|/metrics|/api/v1/models(/.*)?", ANY_TOKEN),
        ("POST", r"/v2/repository/index", ANY_TOKEN),
        (None, r"/api/v1/(datasets|devices|jobs|workers)(/.*)?", "train"),
    )
]


@lru_cache(maxsize=256)
def needed(method: str, path: str) -> str:
    """The scope of a route. One that no rule names is for admins."""
    return next(
        (s for verb, pattern, s in _RULES if verb in (method, None) and pattern.fullmatch(path)), "admin"
    )


def caller(request: Scope) -> Token | None:
    return request.get(_CALLER)


def require(request: Scope, scope: str) -> None:
    """For a request that was let in. Where the server has no tokens, it may do anything."""
    token = caller(request)
    if token and scope != ANY_TOKEN and scope not in token.scopes and "admin" not in token.scopes:
        raise ForbiddenError(
            f"this needs the scope {scope}; the token {token.name!r} has {', '.join(token.scopes)}"
        )


class Access:
    def __init__(self, services: Services, lookups: Lookups) -> None:
        self._services, self._lookups = services, lookups
        self._needs_token = bool(self._tokens())

    async def check(self, exchange: Exchange) -> None:
        if (scope := needed(exchange.scope["method"], exchange.scope["path"])) == ANYONE:
            return
        tokens = await self._lookups.get("tokens", self._tokens)
        self._needs_token |= bool(tokens)  # revoking the last one must not open the server
        if not self._needs_token:
            address, headers = (exchange.scope.get("server") or [""])[0], exchange.headers
            _check_local(address, headers.get(b"host") or b"localhost", headers.get(b"origin"))
            return
        scheme, _, secret = exchange.headers.get(b"authorization", b"").partition(b" ")
        token = tokens.get(digest_of(secret.strip())) if scheme.lower() == b"bearer" else None
        if token is None:
            problem = (
                "this token is not known here, or was revoked" if secret else "this server needs its token"
            )
            raise UnauthorizedError(f"{problem}: send `Authorization: Bearer TOKEN`, or pass --token")
        exchange.scope[_CALLER] = token
        require(exchange.scope, scope)

    def _tokens(self) -> dict[str, Token]:
        found = self._services.tokens.by_digest()
        if secret := own_secret(self._services.settings):
            found[digest_of(secret.encode())] = Token("TAPWISE_TOKEN", ["admin"], 0)
        return found


@lru_cache(maxsize=64)
def _check_local(address: str, host_header: bytes, origin_header: bytes | None) -> None:
    host, origin = host_header.decode("latin-1"), (origin_header or b"").decode("latin-1")
    if not _is_loopback(f"[{address}]" if ":" in address else address):  # an ASGI server may listen anywhere
        raise ForbiddenError("without a token, this server answers only on loopback. See `tapwise tokens`.")
    if not _is_loopback(host):  # a page whose own name was pointed at this machine
        raise ForbiddenError(
            f"without a token, the Host must be localhost or a loopback address, got {host!r}"
        )
    if origin_header is not None and origin not in (f"http://{host}", f"https://{host}"):
        raise ForbiddenError(f"without a token, no web page may call this server; got the Origin {origin!r}")


def _is_loopback(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
