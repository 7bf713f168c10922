"""The syntax of URLs that name data."""

import re

from coteach.errors import CoteachError

_URL = re.compile(r"[a-z][a-z0-9+.-]+://")  # One letter would be a Windows drive.
_COLLAPSED_URL = re.compile(r"[a-z][a-z0-9]+:[/\\]")  # `Path` drops the second slash.
_PASSWORD = re.compile(r"\w\w:/+[^/@:]*:(?!\d+/)[^@]*@|https?:/+[^/]*@", re.IGNORECASE)
_QUERY = re.compile(r"\w\w:/.*\?[\w.%-]+=")


def is_url(path: str) -> bool:
    return "://" in path and bool(_URL.match(path))


def get_protocol(url: str) -> str:
    return url.partition("://")[0]


def remove_queries(text: str) -> str:
    """Return `text` with the query string of each URL in it removed."""
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", text)


def check_no_credentials(path: str) -> None:
    """Refuse secrets, which a run would store and messages would print. The error omits `path`."""
    if _PASSWORD.search(path) or _QUERY.search(path):
        raise CoteachError(
            "a URL must not contain a password, a token or a query string, because the run would "
            "store it; pass credentials in environment variables or in fsspec's configuration"
        )


def check_local_path(path: str) -> None:
    if _COLLAPSED_URL.match(path):
        check_no_credentials(path)
        raise CoteachError(
            f"{path} must be a local path; only data can be a URL, given as a string with ://"
        )
