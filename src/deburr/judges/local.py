"""Judges that are models in this process: a classifier, or a chat model that is asked a question."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor

from deburr.batching import BatchPlanner
from deburr.config import Config, JudgeSpec
from deburr.data.chat import Chat, Style
from deburr.engine import Engine
from deburr.errors import InputError
from deburr.files import digest
from deburr.habits.finding import Exchange
from deburr.judges.judge import Judge, JudgeFailed, asking
from deburr.model.fingerprint import fingerprint
from deburr.model.loading import context_length, explained, load_config, load_tokenizer, own_device
from deburr.model.source import ModelSource

_CLASSIFIED_AT_ONCE = 32
_ANSWERED = 0.01  # the least probability of a yes or a no


class _LocalJudge(Judge):
    """Its weights are loaded when it is first asked something new."""

    def __init__(self, spec: JudgeSpec, config: Config) -> None:
        self._source, self._trusted = ModelSource.find(str(spec.model)), config.loading.trust_remote_code
        self._planner = BatchPlanner(config.batching.batch_size, config.batching.max_memory, config.batching.wait)
        self._asked = spec.label or spec.question or ""
        own = spec.model_dump(include={"label", "question"}, exclude_none=True)
        super().__init__({"model": self._source.public_name, **own, "digest": digest(fingerprint(self._source))})


class Classifier(_LocalJudge):
    """The probability of a label, for the reply alone. A long reply has the highest of its pieces'."""

    def __init__(self, spec: JudgeSpec, config: Config) -> None:
        super().__init__(spec, config)
        self._config = load_config(self._source, self._trusted)
        labels = {str(name).casefold(): int(number) for number, name in self._config.id2label.items()}
        if self._asked.casefold() not in labels:
            known = ", ".join(map(str, list(self._config.id2label.values())[:30]))
            raise InputError(f"judge {spec.model} has no label {self._asked!r}; its labels are {known}")
        self._label = labels[self._asked.casefold()]

    def scores(self, exchanges: Sequence[Exchange]) -> Iterator[tuple[int, float]]:
        tokenizer = self._tokenizer
        room = min(tokenizer.model_max_length, (context_length(self._config) or 512) - 2)  # RoBERTa skips two positions
        encoded = tokenizer(
            [reply for _, reply in exchanges], truncation=True, max_length=room, return_overflowing_tokens=True
        )
        pieces = [tokens or [tokenizer.pad_token_id or 0] for tokens in encoded["input_ids"]]
        found = [0.0] * len(exchanges)
        for row, score in zip(encoded["overflow_to_sample_mapping"], self._classified(pieces)):
            found[row] = max(found[row], score)
        return enumerate(found)

    def _classified(self, pieces: list[list[int]]) -> list[float]:
        model = self._model
        each_its_own = self._config.problem_type == "multi_label_classification" or self._config.num_labels == 1

        @torch.no_grad()
        def work(rows: list[int], size: int, finish: Any) -> None:
            batch = {"input_ids": [pieces[row] for row in rows]}
            logits = model(**self._tokenizer.pad(batch, padding=size > 1, return_tensors="pt").to(model.device)).logits
            if not logits.isfinite().all():
                raise JudgeFailed(f"the outputs of judge {self._source.name} are not finite")
            for row, shares in zip(rows, logits.sigmoid() if each_its_own else logits.softmax(-1)):
                finish(row, float(shares[self._label]))

        pads = None not in (self._tokenizer.pad_token_id, self._config.pad_token_id)
        return self._planner.run(work, list(map(len, pieces)), "judge", batch_size=_CLASSIFIED_AT_ONCE if pads else 1)

    @cached_property
    def _tokenizer(self) -> Any:
        tokenizer = load_tokenizer(self._source, self._trusted)
        tokenizer.padding_side = "right"
        return tokenizer

    @cached_property
    def _model(self) -> Any:
        with explained(self._source, "weights"):
            model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
                self._source.folder,
                dtype=torch.float32,
                use_safetensors=True,
                trust_remote_code=self._trusted,
                output_loading_info=True,
            )
            if report["missing_keys"]:
                raise InputError(
                    f"judge {self._source.name} is not a classifier. To ask it a question, set `question`."
                )
            return model.to(own_device()).eval()


class ChatJudge(_LocalJudge):
    """The odds of Yes against No, as the first token of its answer."""

    def scores(self, exchanges: Sequence[Exchange]) -> Iterator[tuple[int, float]]:
        engine = self._engine
        yes, no = (
            {*self._first_tokens(word)} - {*self._first_tokens(other)} for word, other in (("yes", "no"), ("no", "yes"))
        )

        def odds(_: int, logits: Tensor) -> float:
            shares = logits[0].float().softmax(-1)
            for_it, against = (float(shares[list(tokens)].sum()) for tokens in (yes, no))
            if not for_it + against >= _ANSWERED:
                raise JudgeFailed(
                    f"judge {self._source.name} does not answer with Yes or No, but begins with "
                    f"{engine.tokenizer.decode(shares.argmax())!r}. Use a chat model that need not think first."
                )
            return for_it / (for_it + against)

        questions = [engine.chat.encode(asking(self._asked, exchange)) for exchange in exchanges]
        return enumerate(engine.read(questions, [1] * len(questions), odds, key="judge"))

    def _first_tokens(self, word: str) -> Iterator[int]:
        for form in (word, word.title(), word.upper()):
            for space in ("", " "):
                yield self._engine.tokenizer.encode(space + form, add_special_tokens=False)[0]

    @cached_property
    def _engine(self) -> Engine:
        source = self._source
        engine = Engine.load(
            source.name, revision=source.revision, planner=self._planner, trust_remote_code=self._trusted
        )
        engine.chat = Chat(engine.tokenizer, Style(skips_thinking=True))
        return engine
