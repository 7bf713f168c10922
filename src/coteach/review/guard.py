"""Who may use the server: its own page, under the secret token that starts every path."""

import secrets
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse, RedirectResponse
from starlette.routing import Mount, Router
from starlette.types import ASGIApp, Receive, Scope, Send

_HEADERS = [
    (b"content-security-policy", b"default-src 'self'; frame-ancestors 'none'; base-uri 'none'"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]
_REFUSAL = "Open the address that coteach review has printed; it is new on each start."


class RequestGuard:
    """The token is not a cookie, because a browser sends those to every port of a host.

    Attributes:
        launch_token: Redirects to the page once. The browser's command line, which other accounts
            can read, holds this one only.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.token, self.launch_token = secrets.token_urlsafe(24), secrets.token_urlsafe(24)
        self._app, self._is_launched = Router([Mount(f"/{self.token}", app)]), False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Any) -> None:
            if message["type"] == "http.response.start":
                present = {name for name, _ in message["headers"]}
                message["headers"] = [
                    *message["headers"],
                    *(header for header in _HEADERS if header[0] not in present),
                ]
            await send(message)

        await self._select_target(scope)(scope, receive, send_with_headers)

    def _select_target(self, scope: Scope) -> ASGIApp:
        token, _, rest = scope["path"][1:].partition("/")
        if scope["type"] == "http" and _is_same_origin(scope, is_opening=not rest):
            if secrets.compare_digest(token.encode(), self.token.encode()):
                return self._app
            is_launch = secrets.compare_digest(token.encode(), self.launch_token.encode())
            if is_launch and not self._is_launched:
                self._is_launched = True
                return RedirectResponse(f"/{self.token}/")
        return PlainTextResponse(_REFUSAL, 403)


def _is_same_origin(scope: Scope, is_opening: bool) -> bool:
    """The host check stops DNS rebinding. The others stop another site's forms and scripts, which
    cannot send JSON here without a preflight that we never answer."""
    headers = Headers(scope=scope)
    host, is_reading = headers.get("host", ""), scope["method"] in {"GET", "HEAD"}
    return (
        host.rpartition(":")[0] in {"127.0.0.1", "localhost"}
        and headers.get("origin", f"http://{host}") == f"http://{host}"
        and (is_opening or headers.get("sec-fetch-site", "none") in {"same-origin", "none"})
        and (is_reading or headers.get("content-type") == "application/json")
    )
