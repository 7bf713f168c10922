"""A flag for each setting, made from `Settings` so that the two cannot drift apart."""

import inspect
import typing
from collections.abc import Callable
from typing import Annotated, Any

import typer

from coteach.config.loading import FIELDS
from coteach.config.settings import list_settings
from coteach.config.validation import Stage, get_setting_type
from coteach.errors import UsageError, quote_name

READING = list_settings(Stage.READ)
INTERPRETING = list_settings(Stage.INTERPRET)
FEATURES = list_settings(Stage.FEATURES)


def add_setting_options[Command: Callable[..., None]](*names: str) -> Callable[[Command], Command]:
    """Replace a command's `**settings` with these settings' flags, or with all of them."""

    def decorate(command: Command) -> Command:
        declared = [
            p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD
        ]
        parameters = [*declared, *map(_build_parameter, names or FIELDS)]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def drop_unset(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def parse_grid(specs: list[str] | None) -> dict[str, list[str]]:
    """`KEY=A,B` flags as values by key."""
    result: dict[str, list[str]] = {}
    for spec in specs or []:
        key, _, values = spec.partition("=")
        if not values.strip(", "):
            raise UsageError(f"expected KEY=A,B,…, not {quote_name(spec)}")
        result.setdefault(key.strip(), []).extend(filter(None, map(str.strip, values.split(","))))
    return result


def _build_parameter(name: str) -> inspect.Parameter:
    field, kind = FIELDS[name], get_setting_type(FIELDS[name])
    doc = field.metadata["description"]
    if typing.get_origin(kind) is typing.Literal:
        doc += f" One of {', '.join(typing.get_args(kind))}."
    if field.default is not None:
        doc += f" Default: {str(field.default).lower()}."
    option = typer.Option(
        description=doc,
        show_default=False,
        metavar={int: "N", float: "X", bool: None}.get(kind, "TEXT"),
    )
    # Values stay text: `load_settings` checks them, as it does those from a file or from Python.
    annotation = Annotated[bool | None, option] if kind is bool else Annotated[str | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
