"""How replies are drawn."""

import math
from dataclasses import dataclass, replace

from deburr.errors import InputError


@dataclass(frozen=True)
class Decoding:
    """Temperature first, then top-k, then top-p, as in `transformers`. The default is greedy."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    seed: int = 0

    def __post_init__(self) -> None:
        for name, kind, within, wanted in (
            ("temperature", int | float, lambda value: 0 <= value < math.inf, "a number of at least 0"),
            ("top_p", int | float, lambda value: 0 < value <= 1, "a number over 0 and at most 1"),
            ("top_k", int, lambda value: value >= 0, "a whole number of at least 0"),
            ("seed", int, lambda value: value >= 0, "a whole number of at least 0"),
        ):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, kind) or not within(value):
                raise InputError(f"{name} must be {wanted}, not {value!r}")

    @classmethod
    def asked(cls, temperature: float | None, top_p: float | None, top_k: int | None, seed: int = 0) -> Decoding:
        """Greedy if nothing is set. A cut alone samples at temperature 1."""
        if temperature is None:
            temperature = 0.0 if top_p is None and top_k is None else 1.0
        return cls(temperature, 1.0 if top_p is None else top_p, 0 if top_k is None else top_k, seed)

    @property
    def greedy(self) -> bool:
        return self.temperature == 0

    @property
    def sampled(self) -> Decoding:
        """Itself, or the usual settings if it is greedy."""
        return replace(USUAL, seed=self.seed) if self.greedy else self

    def __str__(self) -> str:
        if self.greedy:
            return "greedy"
        cuts = f", top-p {self.top_p:g}" * (self.top_p < 1) + f", top-k {self.top_k}" * (self.top_k > 0)
        return f"sampled at temperature {self.temperature:g}{cuts}"


GREEDY, USUAL = Decoding(), Decoding(temperature=0.7, top_p=0.95, top_k=50)
