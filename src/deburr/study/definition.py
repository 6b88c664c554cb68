"""What defines a study. A change to any of it would make new trials incomparable with the stored ones."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from deburr.config import Config
from deburr.errors import InputError
from deburr.model.source import ModelSource
from deburr.prompts.sources import PromptSets, named_sources
from deburr.scorers.plugins import Plugin

WEIGHTS = "the model's weights"
_LIBRARIES = ("deburr", "torch", "transformers", "optuna", "numba")
_SCORED_KEYS = {"seed", "system_prompt", "reply_prefix", "max_new_tokens", "search"}
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt")
_UNSCORED_MODEL_KEYS = ("transformers_version", "_name_or_path", "_from_model_config", "use_cache")


def digest(value: Any) -> str:
    content = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return "sha256:" + hashlib.sha256(content).hexdigest()


def settings_of(config: Config, plugins: Sequence[Plugin]) -> dict[str, Any]:
    return config.model_dump(mode="json", include=_SCORED_KEYS) | {
        "target.markers": sorted(config.target.markers),
        "loading.quantize": config.loading.quantize,
        "keep": {
            name: {"markers": sorted(keep.markers), "min_rate": keep.min_rate} for name, keep in config.keeps.items()
        },
        "scorers": {
            plugin.spec.label: plugin.spec.model_dump(mode="json", exclude={"scorer"})
            | {"function": plugin.spec.scorer.rpartition(":")[2], "code": "sha256:" + plugin.source_digest()}
            for plugin in plugins
        },
    }


def contents_of(sets: PromptSets) -> dict[str, str]:
    return {
        f"the prompts of {name}": digest([(p.text, p.system_prompt) for p in prompts]) for name, prompts in sets.items()
    }


def sources_of(config: Config) -> dict[str, Any]:
    """The prompt sources without their folders: what can still be compared when the files are gone."""
    return {
        name: source.model_dump(exclude={"path"}) | {"path": source.path and source.path.name}
        for name, source in named_sources(config).items()
    }


def model_of(source: ModelSource) -> dict[str, str]:
    def text(name: str) -> bytes:
        return (source.folder / name).read_bytes() if (source.folder / name).exists() else b""

    def settings(name: str) -> dict[str, Any]:
        return source.read_json(name) if text(name) else {}

    config = {key: value for key, value in settings("config.json").items() if key not in _UNSCORED_MODEL_KEYS}
    template = text("chat_template.jinja").decode() or settings("tokenizer_config.json").get("chat_template")
    return {
        WEIGHTS: "sha256:" + source.weights_digest(),
        "the model's config": digest([config, settings("generation_config.json").get("eos_token_id")]),
        "the model's chat template": digest(template),
        "the model's tokenizer": digest(b"".join(map(text, _TOKENIZER_FILES))),
    }


def library_versions() -> dict[str, str]:
    return {name: version(name) for name in _LIBRARIES}


def require_unchanged(stored: dict[str, Any], current: dict[str, Any], output: Path, shared: bool = False) -> None:
    changes = list(_changes(stored, json.loads(json.dumps(current)), ""))
    if changes:
        elsewhere = "another --output and --study.name" if shared else "another --output"
        raise InputError(
            f"the study in {output} cannot go on, because this changed: {'; '.join(changes)}. "
            f"Undo the change to resume it, or start a new study with {elsewhere}."
        )


def _changes(stored: Any, current: Any, key: str) -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(current, dict):
        for name in stored | current:
            yield from _changes(stored.get(name), current.get(name), f"{key}.{name}".lstrip("."))
    elif stored != current:
        yield (
            key if "sha256:" in f"{stored}{current}" else f"{key} (was {json.dumps(stored)}, is {json.dumps(current)})"
        )
