"""Checksums of everything in a model that a result depends on."""

from typing import Any

from deburr.errors import InputError
from deburr.files import digest
from deburr.model.source import ModelSource

Fingerprint = dict[str, str]  # by the name that a message gives each part
WEIGHTS = "the model's weights"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt")
_UNSCORED_KEYS = ("transformers_version", "_name_or_path", "_from_model_config", "use_cache")
_ELSEWHERE = ("config.json", "generation_config.json", "tokenizer_config.json", "chat_template.jinja", "model.")


def fingerprint(source: ModelSource) -> Fingerprint:
    """A stored study holds these values, so a part can be added here but never computed another way."""

    def content(name: str) -> bytes:
        return (source.folder / name).read_bytes() if (source.folder / name).exists() else b""

    def settings(name: str) -> dict[str, Any]:
        found = source.read_json(name) if content(name) else {}
        return {key: value for key, value in found.items() if key not in _UNSCORED_KEYS}

    tokenizer = settings("tokenizer_config.json")
    template = tokenizer.pop("chat_template", None)
    others = [name for name in source.loading_files() if not name.startswith((*_TOKENIZER_FILES, *_ELSEWHERE))]
    return {
        WEIGHTS: "sha256:" + source.weights_digest(),
        "the model's config": digest([settings("config.json"), settings("generation_config.json").get("eos_token_id")]),
        "the model's suppressed tokens": digest(settings("generation_config.json").get("suppress_tokens") or []),
        "the model's chat template": digest(content("chat_template.jinja").decode() or template),
        "the model's tokenizer": digest(b"".join(map(content, _TOKENIZER_FILES))),
        "the model's tokenizer settings": digest(tokenizer),
        "the model's other files": digest({name: digest(content(name)) for name in others}),
    }


def base_model(name: str, revision: str | None, expected: Fingerprint) -> ModelSource:
    """The model that an edit was made for."""
    try:
        source = ModelSource.find(name, revision)
    except InputError as error:
        raise InputError(f"{error} (if the base model has moved, give its place with --model)") from error
    changed = [part for part, value in fingerprint(source).items() if expected.get(part, value) != value]
    if changed:
        what = "has other weights than" if WEIGHTS in changed else f"differs in {' and '.join(changed)} from the one"
        raise InputError(f"model {name} {what} the edit was made for; undo that, or give the right one with --model")
    return source
