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


def serve(session: Session, port: int | None, browser: bool) -> Path:
    """Until interrupted. Returns the run that was open last, which retraining changes."""
    session.prepare()
    api, listener = ReviewApi(session), _open_listener(port)
    guard = RequestGuard(api.create_application())
    origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
    config = uvicorn.Config(guard, log_level="error", lifespan="off", timeout_graceful_shutdown=2)
    server = uvicorn.Server(config)
    # On a thread of its own it also works in a notebook, whose event loop is already running.
    thread = threading.Thread(target=lambda: asyncio.run(server.serve([listener])), daemon=True)
    thread.start()
    with contextlib.suppress(KeyboardInterrupt):
        print(f"Reviewing at {origin}/{guard.token}/", flush=True)
        logger.info(f"Each decision is saved to {session.file.path}. Press Ctrl-C when done.")
        if browser:
            address = f"{origin}/{guard.launch_token}/"
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
        while thread.is_alive():
            thread.join(0.2)
    server.should_exit = True
    thread.join(3)
    if api.retraining:
        api.retraining.cancel()
    if notice := api.session.sample.describe_interruption():
        logger.warning(notice)
    return api.session.directory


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
