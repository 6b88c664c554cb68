"""deburr takes unwanted habits out of a language model, without training it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from deburr.config import Config
    from deburr.engine import Engine, Reply
    from deburr.errors import DeburrError, InputError
    from deburr.observer import Observer
    from deburr.pipeline.run import run

# Imported on first use, so that the command line starts without torch.
_HOMES = {
    "Config": "config",
    "DeburrError": "errors",
    "Engine": "engine",
    "InputError": "errors",
    "Observer": "observer",
    "Reply": "engine",
    "run": "pipeline.run",
}
__all__ = ["Config", "DeburrError", "Engine", "InputError", "Observer", "Reply", "run"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'deburr' has no attribute {name!r}")
    return getattr(import_module(f"deburr.{_HOMES[name]}"), name)
