"""moto's S3 server on loopback, behind a middleware that logs requests and injects faults."""

import contextlib
import logging
import re
import socket
import threading
from typing import NamedTuple


class Request(NamedTuple):
    method: str
    path: str
    query: str
    range: str
    access_key: str


class S3Server:
    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.app, self.requests = create_backend_app("s3"), []
        # Given a request, it may block, and may return "drop" or an HTTP status.
        self.choose_fault = lambda request: None
        self.server = make_server("127.0.0.1", 0, self.handle_request, threaded=True)
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        self.lock = threading.Lock()
        threading.Thread(target=self.server.serve_forever, daemon=True).start()

    def put_objects(self, bucket, objects):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends

        backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        if bucket not in backend.buckets:
            backend.create_bucket(bucket, "us-east-1")
        for key, content in objects.items():
            backend.put_object(bucket, key, content).set_acl(self.get_public_acl())

    @staticmethod
    def get_public_acl():
        from moto.s3.models import get_canned_acl

        return get_canned_acl("public-read")

    def list_downloads(self):
        return [r for r in self.requests if r.method == "GET" and r.range]

    def handle_request(self, environ, start_response):
        access_key = re.search(r"Credential=(\w+)", environ.get("HTTP_AUTHORIZATION", ""))
        request = Request(
            *(environ.get(k, "") for k in ("REQUEST_METHOD", "PATH_INFO", "QUERY_STRING")),
            environ.get("HTTP_RANGE", ""),
            access_key[1] if access_key else "",
        )
        self.requests.append(request)
        if isinstance(fault := self.choose_fault(request), int):
            start_response(f"{fault} Error", [("Content-Length", "0")])
            return
        with self.lock:  # moto's objects share one file position.
            body = b"".join(self.app(environ, start_response))
        if fault != "drop":
            yield body
            return
        yield body[: len(body) // 2]
        with contextlib.suppress(OSError):
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
