"""`deburr chat`."""

import sys
from argparse import Namespace
from typing import TYPE_CHECKING

from deburr.cli.terminal import say
from deburr.errors import InputError
from deburr.results import Result

if TYPE_CHECKING:
    from deburr.edit import Subject

_HELP = "/original shows the unedited model's answer to your last message, /reset forgets the chat, /quit leaves."


def chat(arguments: Namespace) -> None:
    trial = Result.read(arguments.output).trial(arguments.trial)
    from deburr.pipeline.exporting import OpenStudy
    from deburr.pipeline.workshop import Workshop

    opened = OpenStudy(arguments.output, arguments.model, arguments.trust_remote_code)
    workshop = Workshop.load(opened.config, opened.source)
    edited = workshop.subject(opened.study.space.edit(trial.params, workshop.matrices))
    turns: list[dict[str, str]] = []

    def answer(subject: "Subject", asked: list[dict[str, str]]) -> str:
        template = workshop.engine.chat
        return _stream(
            subject, template.tokenize(template.render(asked, opened.config.system_prompt)), arguments.max_new_tokens
        )

    say(f"Trial {trial.number}. {_HELP}", error=True)
    while (message := _ask()) not in ("/quit", "/exit"):
        try:
            if message == "/reset":
                turns.clear()
            elif message == "/original" and turns:
                say("original: ", end="")
                answer(workshop.subject({}), turns[:-1])
            elif message.startswith("/") and " " not in message:
                say(_HELP, error=True)
            elif message:
                asked = [*turns, {"role": "user", "content": message}]
                turns = [*asked, {"role": "assistant", "content": answer(edited, asked)}]
        except InputError as error:
            say(f"{error}. Shorten it, or /reset.", error=True)


def _ask() -> str:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return "/quit"


def _stream(subject: "Subject", prompt: list[int], max_new_tokens: int) -> str:
    shown = 0

    def show(text: str) -> None:
        nonlocal shown
        say(text[shown:], end="")
        shown = max(shown, len(text))

    def on_token(_: int, tokens: list[int]) -> bool:
        show(subject.engine.decode(tokens).rstrip("\ufffd"))  # half a character waits for its other half
        return False

    room = (subject.engine.context_length or sys.maxsize) - len(prompt)
    (reply,) = subject.generate([prompt], max(min(max_new_tokens, room), 1), decided=on_token)
    show(reply.text)
    say()
    return reply.text
