"""Settings from their layers: a base, then a recipe, then a configuration file, then overrides."""

import json
import tomllib
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from coteach.config.settings import Settings
from coteach.config.validation import validate_setting
from coteach.errors import CoteachError, build_unknown_name_error
from coteach.files import expand_path

RECIPES = Path(__file__).parent / "recipes"
FIELDS = {field.name: field for field in fields(Settings)}


def load_settings(
    recipe: str | None = None,
    config: str | Path | None = None,
    base: Settings | None = None,
    /,
    **overrides: Any,
) -> Settings:
    if not isinstance(base, Settings | None):
        raise CoteachError(f"settings must be a coteach.Settings, not {type(base).__name__}")
    values: dict[str, Any] = {}
    if recipe is not None:
        recipes = {path.stem: path for path in sorted(RECIPES.glob("*.toml"))}
        if recipe not in recipes:
            raise build_unknown_name_error("recipe", recipe, recipes)
        values |= _read_config(recipes[recipe])
    if config is not None:
        values |= _read_config(expand_path(config))
    return replace(base or Settings(), **values | parse_settings(overrides))


def parse_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """`values` under their settings' names, each of its setting's type. `None` is "not given"."""
    result = {}
    for key, value in values.items():
        name = key.replace("-", "_")
        if name not in FIELDS:
            raise build_unknown_name_error("setting", key, FIELDS)
        if value is not None:
            result[name] = validate_setting(FIELDS[name], value)
    return result


def _read_config(path: Path) -> dict[str, Any]:
    """`path` is a TOML file, or a run's `run.json`, which gives the settings that its user set."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        is_record = path.suffix == ".json"
        return parse_settings(
            json.loads(text)["given_settings"] if is_record else tomllib.loads(text)
        )
    except (OSError, ValueError) as error:
        raise CoteachError(f"cannot use the settings in {path}: {error}") from error
    except (KeyError, TypeError, AttributeError) as error:
        raise CoteachError(f"{path} is neither a TOML file nor a run's run.json") from error
