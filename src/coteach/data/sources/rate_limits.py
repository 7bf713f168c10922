"""The delay that a server asks for, read from the error of any of fsspec's clients."""

import contextlib
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import NamedTuple


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str]


def find_response(error: BaseException | None) -> Response | None:
    """Return the HTTP response that caused `error`, if there was one."""
    while error is not None:
        response = getattr(error, "response", None)
        if isinstance(response, dict):  # botocore
            metadata = response.get("ResponseMetadata", {})
            return Response(metadata.get("HTTPStatusCode", 0), metadata.get("HTTPHeaders", {}))
        if status := getattr(response, "status_code", None):  # huggingface_hub
            return Response(status, getattr(response, "headers", {}))
        if status := getattr(error, "status", None):  # aiohttp
            return Response(status, getattr(error, "headers", None) or {})
        error = error.__cause__
    return None


def compute_retry_delay(response: Response, attempt: int) -> float | None:
    """Return the seconds to wait before a retry, or None if the response asks for no retry."""
    is_limited = response.status == HTTPStatus.TOO_MANY_REQUESTS
    if not is_limited and response.status != HTTPStatus.SERVICE_UNAVAILABLE:
        return None
    retry_after = response.headers.get("retry-after", "").strip()
    if retry_after.isdecimal():
        return int(retry_after)
    with contextlib.suppress(ValueError):
        return max(0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    if not is_limited:
        return None
    reset = re.search(r";\s*t=(\d+)", response.headers.get("ratelimit", ""))  # The Hub sends this.
    return int(reset[1]) if reset else float(2**attempt)
