"""Which Python files a file needs, found without running it."""

import ast
from collections.abc import Iterator
from pathlib import Path


def with_local_imports(file: Path, root: Path) -> list[Path]:
    """The file, and every file under `root` that it imports, at any depth and also inside functions."""
    found = [file]
    for current in found:
        found += [path for path in dict.fromkeys(_imported(current, root)) if path.is_file() and path not in found]
    return found


def _imported(file: Path, root: Path) -> Iterator[Path]:
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except SyntaxError, ValueError:  # importing it will say so, with the line
        return
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = (node.level, node.module or "") if isinstance(node, ast.ImportFrom) else (0, "")
            for alias in node.names:
                place = file.parents[min(level, len(file.parents)) - 1] if level else root
                for part in filter(None, f"{module}.{alias.name}".split(".")):
                    place = place / part
                    if place.is_relative_to(root):
                        yield from (place.with_suffix(".py"), place / "__init__.py")
