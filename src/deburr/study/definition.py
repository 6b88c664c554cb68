"""What defines a study. A change to any of it would make new trials incomparable with the stored ones."""

import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from deburr.config import Config, PromptSource, Sampling, Search, set_name
from deburr.data.chat import Style
from deburr.data.conversation import Conversation
from deburr.data.encoded import Prompts
from deburr.data.pairs import Pair, Preferences
from deburr.decoding import USUAL, Decoding
from deburr.errors import InputError
from deburr.files import digest
from deburr.habits.finding import Detector
from deburr.habits.habit import Conditions, Habit, Task
from deburr.habits.markers import Markers
from deburr.judges.contrast import Contrast
from deburr.model.fingerprint import Fingerprint
from deburr.results import FORMAT_VERSION

_LIBRARIES = ("deburr", "torch", "transformers", "optuna", "numba")
_TRANSFORMERS_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 50}
_WORDING_STEPS, _BEHAVIOUR_STEPS = 90, 45
_MARKERS_SPELT = 20
NO_SAMPLING = {"temperature": 0.0, "top_p": 1.0, "top_k": 0}


class Settings(BaseModel, frozen=True):
    """The keys of the config that scores depend on."""

    seed: int
    dtype: str
    system_prompt: str
    reply_prefix: str | None
    thinking_tags: tuple[str, str] | None = None
    max_new_tokens: int
    decoding: Sampling
    search: Search
    loading: dict[str, str | None]  # only `quantize`

    @classmethod
    def of(cls, config: Config, stored: Settings | None, generation_config: Mapping[str, Any]) -> Settings:
        """What the config leaves unset comes from the stored study, or else from the checkpoint and the defaults."""
        keys: dict[str, Any] = dict.fromkeys(cls.model_fields, True) | {"loading": {"quantize"}}
        given = config.model_dump(include=keys, exclude_unset=True, exclude_none=True)
        values = config.model_dump(include=keys) | {"decoding": _as_deployed(generation_config)}
        wording = any(target.remove == "wording" for target in config.targets.values())
        values["search"]["fit_steps"] = _WORDING_STEPS if wording else _BEHAVIOUR_STEPS
        values = stored.model_dump() if stored else values
        for key, value in given.items():
            if (key, value) != ("dtype", "auto"):
                values[key] = values[key] | value if isinstance(value, dict) else value
        return cls(**values if values["decoding"]["temperature"] else values | {"decoding": NO_SAMPLING})

    @property
    def drawn(self) -> Decoding:
        return Decoding(**dict(self.decoding), seed=self.seed)


def _as_deployed(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    own = {key: generation_config[key] for key in NO_SAMPLING if generation_config.get(key) is not None}
    own |= {"top_k": max(own["top_k"], 0)} if "top_k" in own else {}  # vLLM turns it off with -1
    usual = {key: getattr(USUAL, key) for key in NO_SAMPLING}
    return _TRANSFORMERS_SAMPLING | own if own or generation_config.get("do_sample") else usual


class HabitSpec(BaseModel, frozen=True):
    name: str
    markers: list[str]
    remove: str | None = None  # None if it must stay
    min_rate: float | None = None
    judge: dict[str, str] | None = None  # what decides its answers: no address, folder or key
    pairs: bool = False

    @property
    def signs(self) -> list[str]:
        """How the habit is told, for a reader."""
        if self.judge is not None:
            return [f"judge {key}: {value}" for key, value in self.judge.items() if key != "digest"]
        return self.markers or ["what the rejected replies of its pairs have and the chosen ones lack"]


class Definition(BaseModel, frozen=True):
    begun_in_format: int = FORMAT_VERSION
    settings: Settings
    habits: dict[str, HabitSpec]  # by the name of their prompt set
    scorers: dict[str, dict[str, Any]]
    model: Fingerprint
    sources: dict[str, dict[str, Any]]  # without their folders
    prompts: dict[str, str]  # a digest of each source's
    model_name: str
    public_name: str
    revision: str | None
    libraries: dict[str, str]
    notes: list[str] = []
    began: str | None = None  # the day that a template which tells the date goes on telling

    def style(self, prompts: Prompts | None = None) -> Style:
        settings = self.settings
        skips_thinking = settings.reply_prefix is None and self.begun_in_format > 1
        today = date.fromisoformat(self.began) if self.began else None
        return Style(today, skips_thinking, prompts.thinking_tags if prompts else settings.thinking_tags)

    def task(self, prompts: Prompts, goals: Mapping[str, float], judges: Mapping[str, Detector]) -> Task:
        """`judges` are by the name of their prompt set."""
        settings, habits = self.settings, []
        for key, spec in self.habits.items():
            preferences = prompts.preferences.get(key, Preferences())
            if spec.judge is not None:
                detector = judges[key]
            elif spec.markers:
                detector = Markers(spec.markers, loose=self.begun_in_format == 1)
            else:
                detector = Contrast(preferences.weights)
            goal = goals[spec.name] if spec.min_rate is None else spec.min_rate
            stays, keeps_meaning = spec.remove is None, spec.remove == "wording"
            habits.append(Habit(spec.name, detector, prompts.sets[key], goal, stays, keeps_meaning, preferences.pairs))
        conditions = Conditions(
            settings.drawn,
            settings.max_new_tokens,
            settings.search.kl_tokens,
            settings.system_prompt,
            prompts.reply_prefix,
        )
        return Task(habits, prompts.sets["neutral"], conditions)

    def require_same(self, now: Definition, output: Path, shared: bool) -> None:
        """A source that `now` has no prompts for is gone, so its name and options are compared instead."""

        def view(side: Definition) -> dict[str, Any]:
            habits = {
                key: spec.model_dump(exclude={"name"}) | {"markers": _compared(spec.markers)}
                for key, spec in side.habits.items()
            }
            sources = {
                name: {"system_prompt": source["system_prompt"]} if name in now.prompts else source
                for name, source in side.sources.items()
            }
            return {
                **side.settings.model_dump(),
                **habits,
                **sources,
                **{f"the prompts of {name}": side.prompts.get(name) for name in now.prompts},
                **{part: side.model.get(part) for part in self.model},
                "scorers": side.scorers,
            }

        require_unchanged(view(self), view(now), output, shared)


def _compared(markers: list[str]) -> list[str] | str:
    """A message need not spell out a long list."""
    return sorted(markers) if len(markers) <= _MARKERS_SPELT else digest(sorted(markers))


def habits_of(config: Config, stored: Definition | None, judges: Mapping[str, dict[str, str]]) -> dict[str, HabitSpec]:
    habits = {}
    for name, target in config.targets.items():
        earlier = stored.habits.get(set_name(name)) if stored and "remove" not in target.model_fields_set else None
        remove = earlier.remove if earlier else target.remove
        habits[set_name(name)] = HabitSpec(
            name=name,
            markers=list(target.markers),
            remove=remove,
            judge=judges.get(set_name(name)),
            pairs=bool(target.pairs),
        )
    return habits | {
        set_name(name, stays=True): HabitSpec(name=name, markers=list(keep.markers), min_rate=keep.min_rate)
        for name, keep in config.keeps.items()
    }


def scorers_of(config: Config) -> dict[str, dict[str, Any]]:
    return {
        spec.label: spec.model_dump(mode="json", exclude={"scorer"}) | {"function": spec.scorer.rpartition(":")[2]}
        for spec in config.scorers
    }


def described(source: PromptSource) -> dict[str, Any]:
    return source.model_dump(exclude={"path"}) | {"path": source.path and source.path.name}


def contents_of(name: str, conversations: Sequence[Conversation]) -> str:
    """The order of a source that is split by the seed does not matter."""
    turns = [conversation.turns for conversation in conversations]
    return digest(sorted(set(turns)) if name.endswith(".prompts") else turns)


def contents_of_pairs(pairs: Sequence[Pair]) -> str:
    return digest(sorted({(pair.asked.turns, pair.chosen, pair.rejected) for pair in pairs}))


def library_versions() -> dict[str, str]:
    return {name: version(name) for name in _LIBRARIES}


def require_unchanged(stored: dict[str, Any], current: dict[str, Any], output: Path, shared: bool) -> None:
    changes = list(_changes(stored, current, ""))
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
