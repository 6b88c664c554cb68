"""`deburr init`."""

import re
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path

from deburr import ownership
from deburr.cli.terminal import say, table
from deburr.errors import InputError
from deburr.files import require_creatable

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the recipes inside the package; an editable install leaves them in the checkout.
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parents[1]


def init(arguments: Namespace) -> None:
    recipes = {path.stem: path.read_text("utf-8") for path in sorted((SHIPPED / "configs").glob("*.toml"))}
    if arguments.recipe is None:
        say(table([(name, text.partition("\n")[0].lstrip("# ")) for name, text in recipes.items()]))
        return
    name = arguments.recipe.removesuffix(".toml")
    if name not in recipes:
        raise InputError(f"there is no recipe {name}; choose from {', '.join(recipes)}")
    datasets = re.findall(r'"\.\./(datasets/[^":]+)', recipes[name])
    files = {arguments.to / file: (SHIPPED / file).read_bytes() for file in datasets}
    config = arguments.to / f"{name}.toml"
    files[config] = recipes[name].replace('"../datasets/', '"datasets/').encode()
    write_all(files)
    say(f"Wrote {config} and its prompts. Next: deburr run {config}")


def write_all(files: Mapping[Path, bytes]) -> None:
    """Or none of them."""
    for path, content in files.items():
        ownership.require_writable(path, content)
        require_creatable(path.parent)
    for path, content in files.items():
        ownership.write(path, content)
