"""Recognises a building block by its code, not by its name.

`transformers` copies forwards verbatim between families, and a family that changes one line keeps its own.
"""

import dis
import inspect
from functools import cache
from typing import Any


@cache
def _code(function: Any) -> tuple[Any, ...]:
    """A function's instructions, and those of the rotary helpers it calls."""
    function = inspect.unwrap(function if inspect.isfunction(function) else function.forward)
    code = function.__code__
    helpers = [name for name in code.co_names if name in ("apply_rotary_pos_emb", "rotate_half")]
    # Constants by value, since a docstring shifts their numbers.
    steps = [(one.opcode, one.argval if one.opcode in dis.hasconst else one.arg) for one in dis.get_instructions(code)]
    return steps, code.co_names, [_code(function.__globals__[name]) for name in helpers]


def same_code(kind: Any, *references: Any) -> bool:
    return _code(kind) in map(_code, references)
