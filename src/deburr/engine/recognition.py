"""Recognises a building block by its code, not by its name.

`transformers` copies forwards verbatim between families, and a family that changes one line keeps its own.
"""

import inspect
from functools import cache
from typing import Any


@cache
def _code(function: Any) -> tuple[Any, ...]:
    """A function's instructions, and those of the rotary helpers it calls."""
    function = inspect.unwrap(function if inspect.isfunction(function) else function.forward)
    code = function.__code__
    helpers = [name for name in code.co_names if name in ("apply_rotary_pos_emb", "rotate_half")]
    constants = [constant for constant in code.co_consts if constant != function.__doc__]
    return code.co_code, code.co_names, constants, [_code(function.__globals__[name]) for name in helpers]


def same_code(kind: Any, *references: Any) -> bool:
    return _code(kind) in map(_code, references)
