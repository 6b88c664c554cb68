"""From a file, variables and flags to one config, or to one message that says what is wrong."""

import json
import os
import tomllib
import typing
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsError

from deburr.errors import InputError
from deburr.files import read_text

_MAX_BYTES = 10_000_000
_SOURCE_KEYS = ("prompts", "fit", "search", "holdout", "pairs")


def read_config[Settings: BaseSettings](schema: type[Settings], path: Path, overrides: Mapping[str, Any]) -> Settings:
    try:
        from_file = tomllib.loads(read_text(path, _MAX_BYTES))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error
    from_file = {key.lower(): value for key, value in from_file.items()}  # as pydantic-settings would, but too late
    _anchor_paths(from_file, path.absolute().parent)
    layers = [{"output": f"runs/{path.stem}"}, from_file, _from_environment(schema)]
    layers += [_nested(key, _typed(schema, key, value)) for key, value in overrides.items()]
    try:
        return schema(**reduce(_overlaid, map(_with_source_tables, layers)))
    except ValidationError as error:
        # A mistyped key also makes the right one go missing, so it is the one to report.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise InputError(f"{path}: {_describe(schema, first)}") from None


def keys_of(schema: type[BaseModel], prefix: str = "") -> Iterator[str]:
    """Every dotted key, tables included."""
    for name, field in schema.model_fields.items():
        yield prefix + name
        if inner := _table_in(field.annotation):
            yield from keys_of(inner, f"{prefix}{name}.")


def _table_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_table_in, typing.get_args(annotation))), None)


def _from_environment(schema: type[BaseSettings]) -> dict[str, Any]:
    names = {f"DEBURR_{key.upper().replace('.', '__')}" for key in keys_of(schema)}
    for name in os.environ:
        # Only near misses are refused: other variables may share the prefix, as those of a service called deburr do.
        close = get_close_matches(name, names, 1, 0.85) if name.startswith("DEBURR_") and name not in names else []
        if close and not name.startswith(close[0] + "__"):
            raise InputError(f"unknown variable {name}; did you mean {close[0]}?")
    try:
        return EnvSettingsSource(schema)()
    except SettingsError as error:
        raise InputError(f"a DEBURR_ variable for a list or table is not valid JSON: {error}") from None


def _typed(schema: type[BaseModel], key: str, value: Any) -> Any:
    """A flag's text stays text, for pydantic to convert, unless it spells out a list or a table."""
    if (
        not isinstance(value, str)
        or not value.lstrip().startswith(("[", "{"))
        or key.endswith(("prompt", "fix", "question"))
    ):
        return value
    try:
        return json.loads(value)
    except ValueError:
        try:
            return tomllib.loads(f"value = {value}")["value"]
        except tomllib.TOMLDecodeError:
            raise InputError(f"--{key} is not a valid list or table") from None


def _nested(key: str, value: Any) -> dict[str, Any]:
    first, _, rest = key.partition(".")
    return {first: _nested(rest, value) if rest else value}


def _overlaid(base: dict[str, Any], override: dict[str, Any]) -> dict[str, Any]:
    """As `_merged`, but `target.KEY` reaches a lone [[target]], and `target.NAME.KEY` any that has a name."""
    tables, changes = base.get("target"), override.get("target")
    tables = [tables] if isinstance(tables, dict) else tables
    if not isinstance(changes, dict) or not isinstance(tables, list) or not all(isinstance(t, dict) for t in tables):
        return _merged(base, override)
    names = [str(table.get("name", f"target{number}")).replace("-", "_") for number, table in enumerate(tables, 1)]
    tables = list(tables)
    for key, value in changes.items():
        if key.replace("-", "_") in names and isinstance(value, dict) and key not in _SOURCE_KEYS:
            index, change = names.index(key.replace("-", "_")), _with_source_tables({"target": value})["target"]
        elif len(tables) == 1:
            index, change = 0, {key: value}
        else:
            raise InputError(f"there are several [[target]] tables: say which, as in target.{names[0]}.{key}")
        tables[index] = _merged(tables[index], change)
    return _merged(base, override) | {"target": tables[0] if len(tables) == 1 else tables}


def _merged(base: dict[str, Any], override: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in override.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both_tables else value
    return merged


def _with_source_tables(values: dict[str, Any]) -> dict[str, Any]:
    """Spells each prompt source as a table, so that a flag can set one key of it."""
    parts = [values.get(name) for name in ("target", "neutral", "keep")]
    for section in (table for part in parts for table in (part if isinstance(part, list) else [part])):
        for key in _SOURCE_KEYS:
            if isinstance(section, dict) and isinstance(section.get(key), str):
                section[key] = {"path": section[key]}
    return values


def _anchor_paths(values: dict[str, Any], folder: Path) -> None:
    """Makes the file's paths relative to the file."""

    def anchor(table: Any) -> None:
        for key, value in table.items() if isinstance(table, dict) else enumerate(table):
            if key == "options":
                continue
            if isinstance(value, dict | list):
                anchor(value)
            elif isinstance(value, str) and (
                key in ("path", "output", "offload_folder", "markers")
                or (_is_local(key, value, folder) and not (key == "model" and "url" in table))
            ):
                table[key] = str(folder / os.path.expanduser(value))

    anchor(_with_source_tables(values))


def _is_local(key: Any, value: str, folder: Path) -> bool:
    if key in ("scorer", "judge", "function"):
        return ".py:" in value
    return key in ("model", "dataset") and bool(value) and (value.startswith(".") or (folder / value).exists())


def _describe(schema: type[BaseModel], problem: ErrorDetails) -> str:
    place = [part for part in problem["loc"] if str(part).strip()]
    parts = [part for part in place if isinstance(part, str)]
    key = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in place).lstrip(".")
    if problem["type"] == "missing":
        return f"{key} is required"
    if problem["type"] != "extra_forbidden":
        message = problem["msg"].removeprefix("Value error, ").replace("valid tuple", "list")
        return f"{key}: {message}" if key else message
    keys = list(keys_of(schema))
    siblings = {name.split(".")[-1]: name for name in keys if name.split(".")[:-1] == parts[:-1]}
    misplaced = [name for name in keys if name.split(".")[-1] == parts[-1]]
    nearest = [
        siblings[name] for name in get_close_matches(parts[-1].lower(), siblings, 1, 0.0 if not misplaced else 0.8)
    ]
    return f"unknown key {key}; did you mean {' or '.join(nearest or misplaced[::-1][:2])}?"
