"""Functions that a config names, and checksums of the code behind them."""

import importlib.util
import inspect
import pkgutil
import sys
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from deburr.errors import InputError
from deburr.files import digest
from deburr.imports import with_local_imports

_helpers: set[Path] = set()  # files that earlier loads imported from beside a function's own


def load_function(kind: str, reference: str, group: str, /, *args: Any, **kwargs: Any) -> Any:
    """It must take these arguments."""
    try:
        function = _find(reference, group)
        inspect.signature(function).bind(*args, **kwargs)
    except Exception as error:  # importing runs the user's code, which may raise anything
        raise InputError(f"cannot load {kind} {reference}: {type(error).__name__}: {error}") from error
    return function


def _find(reference: str, group: str) -> Any:
    """From "file.py:function", an entry point in the group, or "package.module:function"."""
    place, _, name = reference.rpartition(":")
    if place.endswith(".py"):
        return getattr(_run_file(Path(place).absolute()), name)
    for entry_point in entry_points(group=group, name=reference):
        return entry_point.load()
    return pkgutil.resolve_name(reference)


def code_digests(function: Any) -> list[str]:
    """Of the function's file, then of the user's own files that it imports. Installed libraries are left out."""
    module = inspect.getmodule(function)
    if module is None or not getattr(module, "__file__", None):
        return [digest(b"")]
    file = Path(str(module.__file__))
    root = file.parents[module.__name__.count(".") + (file.stem == "__init__")]
    installed = root.name in ("site-packages", "dist-packages") or root.is_relative_to(sys.base_prefix + "/lib")
    package = root / module.__name__.partition(".")[0]
    files = [path for path in with_local_imports(file, root) if not installed or path.is_relative_to(package)]
    return [digest(path.read_bytes().replace(b"\r\n", b"\n")) for path in dict.fromkeys((file, *files))]


def _run_file(file: Path) -> Any:
    """As Python runs a script: with its folder on the path, and its helpers read afresh."""
    for name, module in list(sys.modules.items()):
        if _helpers and inspect.ismodule(module) and Path(vars(module).get("__file__") or "") in _helpers:
            del sys.modules[name]
    spec = importlib.util.spec_from_file_location(f"deburr_user_{file.stem}", file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    _helpers.update(with_local_imports(file, file.parent)[1:])
    sys.path[:] = [str(file.parent), *(entry for entry in sys.path if entry != str(file.parent))]
    importlib.invalidate_caches()
    exec(compile(file.read_bytes(), file, "exec"), vars(module))  # not through the loader, whose cache may be stale
    return module
