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
PLAN_SETTINGS = ["image_size", "first_pass_size", "readouts", "adapt", "cascade", "cascade_share"]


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


def get_repeated_settings(given: Mapping[str, Any], resolved: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that repeat a run. A time limit gives way to the plan that it bought, since
    another machine, or a warm cache, would buy another."""
    if not given.get("time_limit"):
        return dict(given)
    merged = {**given, **{name: resolved[name] for name in PLAN_SETTINGS}, "time_limit": None}
    return {name: value for name, value in merged.items() if value is not None}


def _read_config(path: Path) -> dict[str, Any]:
    """`path` is a TOML file, or a run's `run.json`, which gives the settings that its user set."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        is_record = path.suffix == ".json"
        if not is_record:
            return parse_settings(tomllib.loads(text))
        record = json.loads(text)
        return parse_settings(get_repeated_settings(record["given_settings"], record["settings"]))
    except (OSError, ValueError) as error:
        raise CoteachError(f"cannot use the settings in {path}: {error}") from error
    except (KeyError, TypeError, AttributeError) as error:
        raise CoteachError(f"{path} is neither a TOML file nor a run's run.json") from error
