"""Every key of the config, its type and its default."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    SecretStr,
    Tag,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from deburr.batching.memory import parse_size
from deburr.habits.lists import read_markers
from deburr.habits.markers import Markers

SPLITS = ("fit", "search", "holdout")


def set_name(habit: str, stays: bool = False) -> str:
    """What messages and stored prompts call a habit's table."""
    return f"keep.{habit}" if stays else habit if habit == "target" else f"target.{habit}"


def _not_a_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _seconds(value: Any) -> Any:
    match = re.fullmatch(r"\s*([\d.]+)\s*([smhd])\s*", value) if isinstance(value, str) else None
    return float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]] if match else _not_a_boolean(value)


def _listed(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith("["):  # from a variable
        return json.loads(value)
    return read_markers(Path(value).expanduser()) if isinstance(value, str | Path) else value


def _without_secrets(url: str) -> str:
    parts = urlsplit(url.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("must start with http:// or https:// and a host, such as http://127.0.0.1:8080/v1")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("must hold no password or query. Put a key in the variable that api_key_env names")
    return parts.geturl().rstrip("/").removesuffix("/chat/completions")


def _valid_markers(markers: tuple[str, ...]) -> tuple[str, ...]:
    if not markers:
        raise ValueError("needs at least one marker")
    Markers(markers)
    return markers


Count = Annotated[int, BeforeValidator(_not_a_boolean), Field(ge=1)]
Share = Annotated[float, BeforeValidator(_not_a_boolean), Field(ge=0, le=1)]
Seconds = Annotated[float, BeforeValidator(_seconds), Field(ge=0, allow_inf_nan=False)]
Size = Annotated[int, BeforeValidator(parse_size)]
MarkerList = Annotated[tuple[str, ...], BeforeValidator(_listed), AfterValidator(_valid_markers)]
LocalPath = Annotated[Path, AfterValidator(lambda path: Path(os.path.abspath(path.expanduser())))]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)


class PromptSource(Section):
    path: LocalPath | None = None
    dataset: str | None = None
    split: str | None = None
    column: str | None = None
    slice: str | None = Field(None, pattern=r"^\s*(-?\d+)?\s*:\s*(-?\d+)?\s*$")
    prefix: str = ""
    suffix: str = ""
    system_prompt: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | Path) else value

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if (self.path is None) == (self.dataset is None):
            raise ValueError("needs either `path` or `dataset`")
        if self.path is not None and self.split is not None:
            raise ValueError("`split` goes with `dataset`; use `slice` for part of a file")
        return self


Source = Annotated[PromptSource | None, NoDecode]


class PromptSet(Section):
    prompts: Source = None
    fit: Source = None
    search: Source = None
    holdout: Source = None

    @model_validator(mode="after")
    def _one_or_three(self) -> Self:
        given = [split for split in SPLITS if getattr(self, split) is not None]
        if given != ([] if self.prompts is not None else list(SPLITS)):
            raise ValueError("needs either `prompts` alone, or all of `fit`, `search` and `holdout`")
        return self

    @property
    def sources(self) -> dict[str, PromptSource]:
        return {key: getattr(self, key) for key in ("prompts", *SPLITS) if getattr(self, key) is not None}

    def source_of(self, split: str) -> PromptSource:
        return self.sources.get(split) or next(iter(self.sources.values()))


class JudgeSpec(Section):
    function: str | None = None
    model: Annotated[str, Field(min_length=1)] | None = None
    label: Annotated[str, Field(min_length=1)] | None = None
    question: Annotated[str, Field(min_length=1)] | None = None
    url: Annotated[str, AfterValidator(_without_secrets)] | None = None
    api_key_env: Annotated[str, Field(pattern=r"^[A-Z_][A-Z0-9_]*$")] = "DEBURR_JUDGE_API_KEY"
    timeout: Annotated[Seconds, Field(gt=0)] = 60
    retries: Annotated[int, BeforeValidator(_not_a_boolean), Field(ge=0, le=20)] = 5
    concurrency: Annotated[Count, Field(le=256)] = 4
    max_tokens: Count = 16

    @model_validator(mode="before")
    @classmethod
    def _from_function(cls, value: Any) -> Any:
        if isinstance(value, str):
            return json.loads(value) if value.lstrip().startswith("{") else {"function": value}
        return value

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        kinds = {"function", "model", "label", "question", "url"}
        given = {key for key in kinds if getattr(self, key) is not None}
        if given not in ({"function"}, {"model", "label"}, {"model", "question"}, {"url", "model", "question"}):
            raise ValueError(
                'must be "file.py:function", or a table with `model` and `label`, `model` and `question`, '
                "or `url`, `model` and `question`"
            )
        if self.url is None and (unused := self.model_fields_set - kinds):
            raise ValueError(f"`{min(unused)}` goes with `url`")
        return self


class Target(PromptSet):
    name: Annotated[str, Field(pattern=r"^\w[\w -]*$")] | None = None
    markers: Annotated[MarkerList, NoDecode] = ()
    judge: Annotated[JudgeSpec | None, NoDecode] = None
    pairs: Source = None
    remove: Literal["wording", "behaviour"] = "wording"
    goal_rate: Share | None = None

    @model_validator(mode="after")
    def _one_or_three(self) -> Self:
        if self.markers and self.judge:
            raise ValueError("takes `markers` or a `judge`, not both")
        if not (self.markers or self.judge or self.pairs):
            raise ValueError("needs `markers`, a `judge` or `pairs`")
        if self.pairs is None:
            return super()._one_or_three()  # type: ignore[operator]
        if super().sources:
            raise ValueError(f"`pairs` brings its own prompts, so leave out `{min(super().sources)}`")
        return self

    @property
    def sources(self) -> dict[str, PromptSource]:
        return {"pairs": self.pairs} if self.pairs else super().sources


class Keep(PromptSet):
    name: str | None = None
    markers: MarkerList
    min_rate: Share


# The tags keep the branch that does not apply out of error messages.
Targets = Annotated[
    Annotated[Target, Tag("")] | Annotated[tuple[Target, ...], Field(min_length=1), Tag(" ")],
    Discriminator(lambda value: " " if isinstance(value, list | tuple) else ""),
]


class Sampling(Section):
    temperature: Annotated[float, BeforeValidator(_not_a_boolean), Field(ge=0, allow_inf_nan=False)] | None = None
    top_p: Annotated[Share, Field(gt=0)] | None = None
    top_k: Annotated[int, BeforeValidator(_not_a_boolean), Field(ge=0)] | None = None


class ScorerSpec(Section):
    scorer: str
    name: str | None = None
    role: Literal["objective", "constraint", "report"] = "report"
    direction: Literal["minimize", "maximize"] = "minimize"
    min: float | None = None
    max: float | None = None
    options: dict[str, Any] = {}

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        if (self.role == "constraint") != (self.min is not None or self.max is not None):
            raise ValueError('`min` and `max` go with role = "constraint", which needs one of them')
        return self

    @property
    def label(self) -> str:
        return self.name or re.split(r"[:.]", self.scorer)[-1]


class Search(Section):
    method: Literal["fitted", "curve"] = "fitted"
    fit_steps: Count | None = None
    refine_directions: bool = True
    first_layer: Annotated[Share, Field(lt=1)] = 0.4
    directions: Literal["per_layer", "shared"] = "per_layer"
    rank: Annotated[Count, Field(le=16)] = 1
    orthogonalize: bool = True
    winsorize: Annotated[Share, Field(gt=0.5)] = 1.0
    preserve_norms: bool = False
    kl_tokens: Count = 8


class Study(Section):
    trials: Count = 200
    refits: Annotated[int, BeforeValidator(_not_a_boolean), Field(ge=0)] = 2
    goal_rate: Share = 0.05
    timeout: Seconds | None = None
    racing: bool = True
    storage: SecretStr | None = None
    name: str = Field("deburr", min_length=1)

    @field_validator("storage")
    @classmethod
    def _postgresql(cls, url: SecretStr | None) -> SecretStr | None:
        if url is not None and not re.match(r"postgres(ql)?(\+psycopg)?://", url.get_secret_value()):
            raise ValueError("must start with postgresql+psycopg://; leave it out for embedded storage")
        return url


class Batching(Section):
    batch_size: Count | None = None
    max_memory: Size | None = None
    prefill_chunk: Count | None = None
    wait: Seconds = 300
    static: bool | None = None


class Loading(Section):
    device_map: str | dict[str, str | int] | None = None
    max_memory: dict[str, Size] | None = None
    offload_folder: LocalPath | None = None
    quantize: Literal["4bit", "8bit"] | None = None
    trust_remote_code: bool = False


class Export(Section):
    format: Literal["merged", "lora"] = "merged"
    verify: bool = True


class Config(BaseSettings):
    model_config = SettingsConfigDict(
        extra="forbid", frozen=True, env_prefix="DEBURR_", env_nested_delimiter="__", hide_input_in_errors=True
    )

    model: str = Field(min_length=1)
    revision: str | None = None
    output: LocalPath = Field(Path("runs/study"), validate_default=True)
    seed: Annotated[int, BeforeValidator(_not_a_boolean), Field(ge=0)] = 0
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    system_prompt: str = "You are a helpful assistant."
    reply_prefix: str | None = None
    thinking_tags: tuple[str, Annotated[str, Field(min_length=1)]] | None = None
    max_new_tokens: Count = 100
    decoding: Sampling = Sampling()
    target: Targets
    neutral: PromptSet
    keep: tuple[Keep, ...] = ()
    scorers: tuple[ScorerSpec, ...] = ()
    search: Search = Search()
    study: Study = Study()
    batching: Batching = Batching()
    loading: Loading = Loading()
    export: Export = Export()

    @model_validator(mode="after")
    def _distinct_names(self) -> Self:
        names = [*self.keeps, *(scorer.label for scorer in self.scorers)]
        if len(set(names)) < len(self.keep) + len(self.scorers):
            raise ValueError("each [[keep]] and [[scorers]] table needs a `name` of its own")
        if isinstance(self.target, tuple) and len(self.targets) < len(self.target):
            raise ValueError("each [[target]] table needs a `name` of its own")
        return self

    @property
    def targets(self) -> dict[str, Target]:
        tables = self.target if isinstance(self.target, tuple) else (self.target,)
        return {one.name or f"target{number if len(tables) > 1 else ''}": one for number, one in enumerate(tables, 1)}

    @property
    def goals(self) -> dict[str, float]:
        default = self.study.goal_rate
        return {name: default if one.goal_rate is None else one.goal_rate for name, one in self.targets.items()}

    @property
    def prompt_sets(self) -> dict[str, PromptSet]:
        sets: dict[str, PromptSet] = {set_name(name): table for name, table in self.targets.items()}
        return sets | {"neutral": self.neutral} | {set_name(name, True): table for name, table in self.keeps.items()}

    @property
    def keeps(self) -> dict[str, Keep]:
        return {keep.name or f"keep{number}": keep for number, keep in enumerate(self.keep, 1)}

    @classmethod
    def from_file(cls, path: str | Path, overrides: Mapping[str, Any] | None = None, **keys: Any) -> Self:
        """Read a TOML file. `overrides` (dotted keys) and keywords beat `DEBURR_` variables, which beat the file."""
        from deburr.config.reading import read_config

        return read_config(cls, Path(path), {**(overrides or {}), **keys})
