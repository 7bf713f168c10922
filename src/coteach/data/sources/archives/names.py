"""The names of members, where an archive stores bytes and declares no encoding."""

import contextlib
import re
from collections.abc import Collection

from coteach.errors import CoteachError, format_parameter, quote_name
from coteach.progress import logger

# In Shift-JIS, GBK and Big5, the second byte of a character can be that of a backslash.
_AMBIGUOUS_BACKSLASH = re.compile(rb"[\x80-\xff]\\")


def decode_names(
    names: Collection[bytes], encoding: str, default_encoding: str, archive: str
) -> dict[bytes, str]:
    """Decode `names` with the user's `encoding` or as UTF-8, which macOS and Linux write without
    declaring it. If `encoding` is UTF-8, other names get the format's `default_encoding`."""
    is_explicit = _is_legacy_encoding(encoding)
    candidates = []
    for candidate in [encoding] * is_explicit + ["utf-8"]:
        with contextlib.suppress(UnicodeError):
            candidates.append({name: name.decode(candidate) for name in names})
    if candidates:
        # `encoding` may be meant for a table alone. Misread UTF-8 has more characters.
        return min(candidates, key=lambda decoded: sum(map(len, decoded.values())))
    hint = f"set {format_parameter('encoding')} to their encoding, such as cp932, gbk or cp866"
    if is_explicit:
        raise CoteachError(f"the file names in {archive} are not {encoding} text; {hint}")
    decoded, legacy_names = {}, []
    for name in names:
        try:
            decoded[name] = name.decode()
        except UnicodeError:
            decoded[name] = name.decode(default_encoding, "surrogateescape")
            legacy_names.append(name)
    directories = {decoded[name].rpartition("/")[0] for name in legacy_names}
    has_collision = len({name.casefold() for name in directories}) < len(directories)
    if has_collision or any(b"/" in n and _AMBIGUOUS_BACKSLASH.search(n) for n in legacy_names):
        # Either would merge two classes.
        raise CoteachError(f"the file names in {archive} are not UTF-8; {hint}")
    logger.warning(f"The file names in {archive} are not UTF-8. If they look wrong, {hint}.")
    return decoded


def _is_legacy_encoding(encoding: str) -> bool:
    """Return False for UTF-8, and for encodings such as UTF-16 that no archive uses for names."""
    try:
        return (
            b"a/".decode(encoding, "replace") == "a/"
            and "é".encode().decode(encoding, "replace") != "é"
        )
    except LookupError as error:
        raise CoteachError(f"unknown encoding {quote_name(encoding)}") from error
