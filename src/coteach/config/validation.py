"""The type and bounds of one setting, checked with msgspec."""

import contextlib
import csv
import enum
import io
import os
import re
import typing
from collections.abc import Iterable, Mapping
from dataclasses import Field, field
from typing import Annotated, Any, Literal

import msgspec

from coteach.errors import UsageError, build_unknown_name_error, format_parameter, quote_name

MAX_NUMBER = 10**15
LIST_SETTINGS = {"classes", "class_order", "class_weight", "class_description"}  # one line of CSV


class Stage(enum.IntEnum):
    """The first step of a run whose result depends on a setting, in the order of execution."""

    READ = enum.auto()  # finding the images and the labels
    INTERPRET = enum.auto()  # classes, groups and votes
    PREPARE = enum.auto()  # the data set and the kind of network, for training only
    FEATURES = enum.auto()
    STAGE1 = enum.auto()
    STAGE2 = enum.auto()  # and whatever follows it


def define_setting(
    stage: Stage,
    default: Any,
    description: str,
    ge: float = 0,
    le: float = MAX_NUMBER,
    is_identity: bool = True,
) -> Any:
    """A dataclass field. The inclusive bounds apply to numbers. Without `is_identity` a run may
    resume under another value, because the data's digest covers any effect on the result."""
    metadata = {"stage": stage, "description": description, "is_identity": is_identity}
    return field(default=default, metadata=metadata | {"bounds": (ge, le)})


def get_setting_type(setting: Field[Any]) -> Any:
    """The field's type, without `None`."""
    arguments = typing.get_args(setting.type)
    return arguments[0] if type(None) in arguments else setting.type


def validate_setting(setting: Field[Any], value: Any) -> Any:
    """`value` as the setting's type. It may be text, as it is on a command line."""
    if value is None and setting.default is None:
        return None
    if setting.name in LIST_SETTINGS and not isinstance(value, str) and isinstance(value, Iterable):
        items = (f"{k}:{v}" for k, v in value.items()) if isinstance(value, Mapping) else value
        csv.writer(buffer := io.StringIO(), lineterminator="").writerow(items)
        value = buffer.getvalue()
    kind, (ge, le) = get_setting_type(setting), setting.metadata["bounds"]
    origin = typing.get_origin(kind)
    if origin is Literal and value not in typing.get_args(kind):
        raise build_unknown_name_error(setting.name, str(value), typing.get_args(kind))
    target: Any = kind
    if kind in (int, float):
        target = Annotated[kind, msgspec.Meta(ge=ge, le=le)]
    elif origin is tuple:
        target = tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
    try:
        return msgspec.convert(_convert_to_builtin(value, kind), target, strict=False)
    except msgspec.ValidationError as error:
        expected = {int: "an integer", float: "a number", bool: "true or false", str: "text"}
        bounds = f" of at least {ge:g}" if le == MAX_NUMBER else f" from {ge:g} to {le:.10g}"
        raise UsageError(
            f"{format_parameter(setting.name)} must be {expected.get(kind, 'a list of integers')}"
            f"{bounds if kind in (int, float) else ''}, not {quote_name(value)}"
        ) from error


def _convert_to_builtin(value: Any, kind: Any) -> Any:
    """Paths, NumPy values and numbers such as ".5", none of which msgspec reads."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if kind is str and isinstance(value, os.PathLike | int):
        return str(value)
    if typing.get_origin(kind) is tuple:
        items = value if isinstance(value, list | tuple) else str(value).replace(",", " ").split()
        return [_convert_to_builtin(item, int) for item in items]
    if kind in (int, float) and isinstance(value, str):
        with contextlib.suppress(ValueError):
            return kind(value)
    return value


def parse_noise(spec: str) -> tuple[str, float]:
    kind, _, rate = spec.partition(":")
    is_rate = rate.replace(".", "", 1).isdecimal() and float(rate) <= 1
    if kind in {"symmetric", "asymmetric"} and is_rate:
        return kind, float(rate)
    raise UsageError(
        f"{format_parameter('noise')} must be like symmetric:0.4 or asymmetric:0.3, not "
        f"{quote_name(spec)}"
    )


def check_group_pattern(pattern: str, column: str | None) -> None:
    parameter = format_parameter("group_pattern")
    if column:
        raise UsageError(f"pass {parameter} or {format_parameter('group_column')}, not both")
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise UsageError(f"{parameter} is not a regular expression: {error}") from error


def parse_list(text: str) -> list[str]:
    return [
        item.strip() for item in next(csv.reader([" ".join(text.splitlines())]), []) if item.strip()
    ]
