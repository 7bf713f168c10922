"""Access control: a request must be same-origin, and its path must start with a secret token."""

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
_FORBIDDEN_MESSAGE = "Open the address that coteach review has printed; it is new on each start."


class RequestGuard:
    """ASGI middleware that rejects unauthorised requests and adds security headers.

    The token is not a cookie, because a browser sends cookies to every port of a host.

    Attributes:
        launch_token: Redirects to the page once. Only this token appears in the browser's command
            line, which other accounts can read.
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
        if scope["type"] == "http" and _is_same_origin(scope, is_page_request=not rest):
            if secrets.compare_digest(token.encode(), self.token.encode()):
                return self._app
            is_launch = secrets.compare_digest(token.encode(), self.launch_token.encode())
            if is_launch and not self._is_launched:
                self._is_launched = True
                return RedirectResponse(f"/{self.token}/")
        return PlainTextResponse(_FORBIDDEN_MESSAGE, 403)


def _is_same_origin(scope: Scope, is_page_request: bool) -> bool:
    """The Host check prevents DNS rebinding. The other checks reject cross-site forms and scripts,
    which cannot send JSON without a CORS preflight, and no preflight succeeds."""
    headers = Headers(scope=scope)
    host, is_safe_method = headers.get("host", ""), scope["method"] in {"GET", "HEAD"}
    return (
        host.rpartition(":")[0] in {"127.0.0.1", "localhost"}
        and headers.get("origin", f"http://{host}") == f"http://{host}"
        and (is_page_request or headers.get("sec-fetch-site", "none") in {"same-origin", "none"})
        and (is_safe_method or headers.get("content-type") == "application/json")
    )
