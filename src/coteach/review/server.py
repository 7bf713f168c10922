"""The review page's web server, on the loopback interface only."""

import asyncio
import contextlib
import socket
import threading
import webbrowser
from pathlib import Path

import uvicorn

from coteach.errors import CoteachError
from coteach.progress import logger
from coteach.review.guard import RequestGuard
from coteach.review.routes import ReviewApi
from coteach.review.session import Session

DEFAULT_PORT = 8642


class ReviewServer:
    """Serves `session` from construction until `stop`.

    It runs on its own thread, so that it also works in a notebook, whose event loop is running.

    Attributes:
        url: The page's URL, which contains the access token.
        launch_url: Redirects to `url`, once.
    """

    def __init__(self, session: Session, port: int | None) -> None:
        session.prepare()
        self.api, listener = ReviewApi(session), _open_listener(port)
        guard = RequestGuard(self.api.create_application())
        origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.url, self.launch_url = f"{origin}/{guard.token}/", f"{origin}/{guard.launch_token}/"
        self._server = uvicorn.Server(
            uvicorn.Config(
                guard, log_level="error", lifespan="off", ws="none", timeout_graceful_shutdown=2
            )
        )
        self.thread = threading.Thread(
            target=lambda: asyncio.run(self._server.serve([listener])), daemon=True
        )
        self.thread.start()

    def stop(self) -> None:
        """Stop serving, and cancel any retraining."""
        self._server.should_exit = True
        self.thread.join(3)
        if self.api.retraining:
            self.api.retraining.cancel()


def serve(session: Session, port: int | None, browser: bool) -> Path:
    """Serve until interrupted. Returns the last open run's directory, which retraining changes."""
    server = ReviewServer(session, port)
    with contextlib.suppress(KeyboardInterrupt):
        print(f"Reviewing at {server.url}", flush=True)
        logger.info(f"Each decision is saved to {session.file.log.path}. Press Ctrl-C when done.")
        if browser:
            threading.Thread(target=webbrowser.open, args=[server.launch_url], daemon=True).start()
        while server.thread.is_alive():
            server.thread.join(0.2)
    server.stop()
    if notice := server.api.session.sample.describe_interruption():
        logger.warning(notice)
    return server.api.session.directory


def _open_listener(port: int | None) -> socket.socket:
    try:
        listener = socket.create_server(("127.0.0.1", DEFAULT_PORT if port is None else port))
    except OSError as error:
        if port is not None:
            raise CoteachError(
                f"cannot listen on port {port}: it is in use or not allowed"
            ) from error
        return _open_listener(0)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # avoids delayed-ACK stalls
    return listener
