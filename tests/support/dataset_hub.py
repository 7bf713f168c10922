"""A loopback mock of the data set API of the Hugging Face Hub, which logs what it sends."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPOSITORY = "datasets/owner/name"


class HubServer(ThreadingHTTPServer):
    """Serves `files` in the root of one repository."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.paths, self.download_sizes = {}, [], []
        # Given a request's path and headers, it may return the status and headers of an error.
        self.choose_error = lambda path, headers: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, server = unquote(urlsplit(self.path).path), self.server
        server.paths.append(path)
        if error := server.choose_error(path, self.headers):
            return self.send_body(*error)
        if path == f"/api/{REPOSITORY}":
            return self.send_body(200, {}, b'{"id": "owner/name"}')
        if path == f"/api/{REPOSITORY}/tree/main":
            entries = [
                {"type": "file", "path": name, "size": len(c), "oid": hashlib.sha1(c).hexdigest()}
                for name, c in server.files.items()
            ]
            return self.send_body(200, {}, json.dumps(entries).encode())
        content = server.files.get(path.removeprefix(f"/{REPOSITORY}/resolve/main/"))
        if content is None:
            return self.send_body(404, {"X-Error-Code": "EntryNotFound"})
        if self.command == "HEAD":
            return self.send_body(200, {}, content)
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        server.download_sizes.append(len(body := content[first : last + 1]))
        return self.send_body(206, {}, body)

    do_HEAD = do_GET

    def do_POST(self):
        """The only POST request is `paths-info`, for a path that the listing lacks."""
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.paths.append(self.path)
        self.send_body(200, {}, b"[]")

    def send_body(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
