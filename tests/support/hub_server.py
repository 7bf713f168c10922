"""A loopback mock of the Hugging Face Hub's file downloads, with injected faults."""

import contextlib
import hashlib
import http.server
import threading

from huggingface_hub import constants

from coteach.models import downloads

COMMIT = "c" * 40


class HubHandler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_file()

    def do_GET(self):
        self.send_file()

    def send_file(self):
        hub, byte_range = self.server, self.headers["Range"]
        hub.requests.append((self.command, self.path, self.headers))
        fault = next(hub.faults[self.command], None)
        repository, _, rest = self.path.removeprefix("/").partition("/resolve/")
        content = hub.files.get(f"{repository}/{rest.partition('/')[2]}".rstrip("/"))
        if fault == "disconnect":
            return
        if isinstance(fault, int):
            self.send_head(fault, {"Retry-After": hub.retry_after})
            return
        if content is None:
            self.send_head(404, {"X-Error-Code": "EntryNotFound"})
            return
        algorithm = "sha1" if rest.endswith(".json") else "sha256"
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.new(algorithm, content).hexdigest()}
        if is_partial := byte_range and hub.supports_ranges:
            start, last = map(int, byte_range.removeprefix("bytes=").split("-"))
            content = content[start : last + 1]
        self.send_head(206 if is_partial else 200, headers | {"Content-Length": len(content)})
        if self.command == "GET":
            if fault == "truncate":
                content = content[: len(content) // 2]
            elif fault == "corrupt":
                content = content[::-1]
            hub.sent_bytes += len(content)
            with contextlib.suppress(ConnectionError):
                self.wfile.write(content)

    def send_head(self, status, headers):
        self.send_response(status)
        for name, value in ({"Content-Length": 0} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass


class HubServer(http.server.ThreadingHTTPServer):
    """`files` maps OWNER/NAME/FILENAME to bytes. `faults` maps a method to an iterator with an item
    for each request: None, a status code, "disconnect", "truncate" or "corrupt"."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.requests, self.sent_bytes = {}, [], 0
        self.faults = {"HEAD": iter(()), "GET": iter(())}
        self.supports_ranges, self.retry_after = True, 0

    def stop(self):
        self.shutdown()
        self.server_close()


@contextlib.contextmanager
def serve_hub(directory, monkeypatch):
    """Point the client at a new `HubServer`, with an empty HF_HOME in `directory` and no delay
    between retries."""
    hub = HubServer()
    for name, value in {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(directory / "hub"),
        "HF_ASSETS_CACHE": str(directory / "assets"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(downloads, "RETRY_DELAYS", (0,) * len(downloads.RETRY_DELAYS))
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield hub
    finally:
        hub.stop()
