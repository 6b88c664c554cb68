"""Reading and checking everything a run is given, before any long work."""

import logging
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property, partial

from deburr.config import SPLITS, Config
from deburr.data.chat import Chat
from deburr.data.conversation import Conversation
from deburr.data.encoded import Prompts, encode_sets, tokens_of
from deburr.data.pairs import Pair, Preferences, of_prompts
from deburr.data.sets import Sets, arrange, sources_of
from deburr.data.sources import read_pairs, read_source
from deburr.errors import InputError
from deburr.export.folder import require_adapter_possible
from deburr.habits.habit import Task
from deburr.judges import Judge, judges_of
from deburr.judges.contrast import learn
from deburr.measure.prefix import detect_reply_prefix, detect_thinking_tags
from deburr.measure.scorers import Scorer
from deburr.model.fingerprint import fingerprint
from deburr.model.loading import context_length, load_config, load_tokenizer
from deburr.model.source import ModelSource
from deburr.pipeline.model import Model
from deburr.study import format1
from deburr.study.definition import (
    Definition,
    Settings,
    contents_of,
    contents_of_pairs,
    described,
    habits_of,
    library_versions,
    scorers_of,
)
from deburr.study.stages import DEFINITION, PROMPTS, Stages

log = logging.getLogger(__name__)
_PREFIX_SAMPLE = 12


@dataclass(frozen=True)
class Inputs:
    config: Config
    source: ModelSource
    conversations: dict[str, list[Conversation]]  # by source; a study that resumes may have lost some files
    pairs: dict[str, list[Pair]]  # likewise
    scorers: list[Scorer]
    judges: dict[str, Judge]  # by prompt set
    definition: Definition

    @classmethod
    def read(cls, config: Config, stages: Stages | None = None) -> Inputs:
        """With the stages of a study that has begun, refuses whatever has changed since."""
        stored = stages.get(DEFINITION) if stages else None
        sources, conversations, pairs = sources_of(config.prompt_sets), {}, {}
        for name, source in sources.items():
            if stored and source.path is not None and not source.path.exists():
                log.warning("%s is gone, so the study goes on with its stored prompts of %s", source.path, name)
            elif name.endswith(".pairs"):
                pairs[name] = read_pairs(source)
                conversations[name] = [pair.asked for pair in pairs[name]]
            else:
                conversations[name] = read_source(source)
        scorers = [Scorer(spec) for spec in config.scorers]
        # A branch on the Hub may have moved since the study began.
        pinned = stored.revision if stored and stored.model_name == config.model else None
        model = ModelSource.find(config.model, config.revision or pinned)
        if config.export.format == "lora":
            require_adapter_possible(model)
        judges = judges_of(config)
        contents = {name: contents_of(name, read) for name, read in conversations.items()}
        contents |= {name: contents_of_pairs(read) for name, read in pairs.items()}
        definition = _definition(config, stored, model, contents, judges)
        inputs = cls(config, model, conversations, pairs, scorers, judges, definition)
        if stages and stored:
            return inputs.resuming(stages)
        inputs.encoded  # noqa: B018 - needs only the tokenizer, so a long prompt is refused before the weights load
        return inputs

    def resuming(self, stages: Stages) -> Inputs:
        stored, now = stages.require(DEFINITION), self.definition
        if stored.begun_in_format == 1:  # it kept no digest of each source
            prompts, sources = stages.get(PROMPTS), sources_of(self.config.prompt_sets)
            same = [
                name
                for name, read in self.conversations.items()
                if prompts is None or format1.same_prompts(prompts, name, read, sources[name].suffix)
            ]
            stored = stored.model_copy(update={"prompts": {name: now.prompts[name] for name in same}})
        stored.require_same(now, self.config.output, shared=self.config.study.storage is not None)
        return replace(self, definition=stored)

    @cached_property
    def sets(self) -> Sets:
        if gone := sources_of(self.config.prompt_sets).keys() - self.conversations.keys():
            raise InputError(f"the study has not stored its prompts yet, so it needs the file of {min(gone)}")
        settings = self.definition.settings
        return arrange(self.config.prompt_sets, self.conversations, settings.system_prompt, settings.seed)

    @cached_property
    def encoded(self) -> Prompts:
        trusted, settings = self.config.loading.trust_remote_code, self.definition.settings
        context, chat = (
            context_length(load_config(self.source, trusted)),
            Chat(load_tokenizer(self.source, trusted), self.definition.style()),
        )
        found = encode_sets(chat, self.sets.splits, settings.reply_prefix or "", settings.max_new_tokens, context)
        return replace(found, preferences=self._preferences)

    @cached_property
    def _preferences(self) -> dict[str, Preferences]:
        """The pairs of the fit prompts, and what tells their sides apart if nothing else does."""
        found = {}
        for name, spec in self.definition.habits.items():
            if spec.pairs:
                fit, search = (of_prompts(self.pairs[f"{name}.pairs"], self.sets.splits[name][s]) for s in SPLITS[:2])
                found[name] = Preferences(fit, {} if spec.markers or spec.judge else learn(name, fit, search))
        return found

    def task(self, prompts: Prompts) -> Task:
        return self.definition.task(prompts, self.config.goals, self.judges)

    def model(self) -> Model:
        settings = self.definition.settings
        loading = self.config.loading.model_copy(update=settings.loading)
        return Model(self.source, settings.dtype, loading, self.config.batching, self.definition.style())

    def prompts(self, model: Model) -> Prompts:
        """Each ends where the model's answer starts."""
        settings, task = self.definition.settings, self.task(self.encoded)
        sets, engine = [*(habit.prompts.fit for habit in task.targets), task.neutral.fit], model.engine
        sample = [prompt for some in sets for prompt in some[:: max(len(some) // _PREFIX_SAMPLE, 1)][:_PREFIX_SAMPLE]]
        if tags := detect_thinking_tags(engine, tokens_of(sample), settings.max_new_tokens):
            model.restyle(replace(model.style, thinking_tags=tags))
        prefix = settings.reply_prefix
        if prefix is None:
            prefix = detect_reply_prefix(engine, tokens_of(sample), partial(_may_be_habit, task))
            if prefix:
                log.info("Scoring starts after the reply prefix %r", prefix)
        if prefix == self.encoded.reply_prefix and not tags:
            return self.encoded
        found = encode_sets(engine.chat, self.sets.splits, prefix, settings.max_new_tokens, engine.context_length)
        return replace(found, preferences=self._preferences)


def _may_be_habit(task: Task, beginning: str) -> bool:
    return task.opens_with_habit(beginning) or not all(habit.detector.instant for habit in task.targets)


def _definition(
    config: Config, stored: Definition | None, model: ModelSource, contents: dict[str, str], judges: dict[str, Judge]
) -> Definition:
    generation = "generation_config.json"
    deployed = model.read_json(generation) if (model.folder / generation).exists() else {}
    return Definition(
        settings=Settings.of(config, stored.settings if stored else None, deployed),
        habits=habits_of(config, stored, {name: judge.identity for name, judge in judges.items()}),
        scorers=scorers_of(config),
        model=fingerprint(model),
        sources={name: described(source) for name, source in sources_of(config.prompt_sets).items()},
        prompts=contents,
        model_name=config.model,
        public_name=model.public_name,
        revision=model.revision,
        libraries=library_versions(),
        began=date.today().isoformat(),
    )
