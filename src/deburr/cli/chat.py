"""`deburr chat`."""

import sys
from argparse import Namespace
from dataclasses import replace
from typing import TYPE_CHECKING

from deburr.cli.terminal import say
from deburr.data.chat import Style
from deburr.decoding import Decoding
from deburr.errors import InputError
from deburr.results import Result

if TYPE_CHECKING:
    from deburr.edit.live import Subject

_HELP = "/original shows the unedited model's answer to your last message, /reset forgets the chat, /quit leaves."


def chat(arguments: Namespace) -> None:
    trial = Result.read(arguments.output).trial(arguments.trial)
    from deburr.pipeline.saved import SavedStudy

    study = SavedStudy.read(arguments.output)
    settings = study.definition.settings
    decoding = _decoding(settings.drawn, arguments)
    model = study.model(arguments.model, arguments.trust_remote_code)
    model.restyle(Style())  # as the export will be used
    edited = model.subject(study.edit(trial, model))
    turns: list[dict[str, str]] = []

    def answer(subject: Subject, asked: list[dict[str, str]]) -> str:
        prompt = model.engine.chat.encode(asked, settings.system_prompt)
        return _stream(subject, prompt, arguments.max_new_tokens, decoding)

    say(f"Trial {trial.number}, {decoding}. {_HELP}", error=True)
    while (message := _ask()) not in ("/quit", "/exit"):
        try:
            if message == "/reset":
                turns.clear()
            elif message == "/original" and turns:
                say("original: ", end="")
                answer(model.subject(), turns[:-1])
            elif message.startswith("/") and " " not in message:
                say(_HELP, error=True)
            elif message:
                asked = [*turns, {"role": "user", "content": message}]
                turns = [*asked, {"role": "assistant", "content": answer(edited, asked)}]
        except InputError as error:
            say(f"{error}. Shorten it, or /reset.", error=True)


def _decoding(studied: Decoding, arguments: Namespace) -> Decoding:
    given = {name: value for name in vars(studied) if (value := getattr(arguments, name)) is not None}
    if studied.greedy:
        return Decoding.asked(arguments.temperature, arguments.top_p, arguments.top_k, given.get("seed", studied.seed))
    return replace(studied, **given)


def _ask() -> str:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return "/quit"


def _stream(subject: Subject, prompt: list[int], max_new_tokens: int, decoding: Decoding) -> str:
    shown = 0

    def show(text: str) -> None:
        nonlocal shown
        say(text[shown:], end="")
        shown = max(shown, len(text))

    def on_token(_: int, tokens: list[int]) -> bool:
        show(subject.engine.decode(tokens).rstrip("\ufffd"))  # half a character waits for its other half
        return False

    room = subject.engine.room_after(len(prompt))
    (reply,) = subject.generate([prompt], max(min(max_new_tokens, room), 1), decoding, decided=on_token)
    show(reply.text)
    say()
    return reply.text
