"""The commands and their flags."""

import argparse
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from deburr.errors import InputError

_LARGEST_SCALE = 4
_OVERRIDES = "Any config key can be given as a flag, such as --output DIR or --study.trials 20."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def _scale(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text) or float(text) > _LARGEST_SCALE:
        raise argparse.ArgumentTypeError(f"must be a number from 0 to {_LARGEST_SCALE}, such as 0.5, not {text!r}")
    return float(text)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    about = "Take unwanted habits out of a language model, without training it."
    parser = _Parser(prog="deburr", description=about, suggest_on_error=True)
    parser.add_argument("--version", action="version", version=f"deburr {version('deburr')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, module: str, text: str, takes: str | None = None) -> Any:
        epilog = _OVERRIDES if takes == "config" else None
        sub = commands.add_parser(name, help=text, description=text, epilog=epilog, allow_abbrev=False)
        sub.set_defaults(handler=f"{module}:{name}")
        if takes:
            sub.add_argument(takes, metavar=takes.upper(), type=str if takes == "model" else Path)
        return sub

    _study_commands(command)
    _result_commands(command)
    _engine_commands(command)
    arguments, rest = parser.parse_known_args(argv)
    if rest and not hasattr(arguments, "config"):
        raise InputError(f"unknown argument {rest[0].partition('=')[0]} (see `deburr {arguments.command} --help`)")
    arguments.overrides = _overrides(rest)
    return arguments


def _study_commands(command: Any) -> None:
    init = command("init", "recipes", "Write a recipe and its prompts to a folder; without a name, list them.")
    init.add_argument("recipe", nargs="?", metavar="RECIPE")
    init.add_argument("--to", type=Path, default=Path(), metavar="DIR", help="default: the working folder")
    command("check", "studies", "Preflight: prompts, weights to be edited, baseline rate, memory and time.", "config")
    command("run", "studies", "Start or resume the study, export the selected trial, write the report.", "config")
    evaluate = command("evaluate", "studies", "Score another checkpoint against the config's model.", "config")
    evaluate.add_argument("--candidate", required=True, metavar="MODEL")
    evaluate.add_argument("--tasks", default="", metavar="A,B", help="lm-eval tasks or task files, before and after")
    evaluate.add_argument("--limit", type=_count, metavar="N", help="examples of each task; default: all")
    evaluate.add_argument("--json", action="store_true")


def _result_commands(command: Any) -> None:
    command("status", "outputs", "Show progress and the Pareto front.", "output").add_argument(
        "--json", action="store_true"
    )
    command("report", "outputs", "Rewrite report.html.", "output")
    export = command("export", "outputs", "Write any finished trial.", "output")
    export.add_argument("--format", choices=("merged", "lora", "gguf"), default="merged")
    export.add_argument("--verify", action="store_true", help="load the export and compare it with the live edit")
    export.add_argument("--scale", type=_scale, default=1.0, metavar="S", help="a share of the trial's strength")
    compare = command("compare", "outputs", "Holdout scores, changes and replies of trials, side by side.", "output")
    compare.add_argument("--trial", type=int, action="append", metavar="N", help="repeat it; default: the front")
    compare.add_argument("--json", action="store_true")
    rebuild = command("rebuild", "outputs", "Write an export's weights again from its deburr.json.", "manifest")
    chat = command("chat", "chat", "Talk to the edited model.", "output")
    chat.add_argument("--max-new-tokens", type=_count, default=256, metavar="N")
    _sampling_flags(chat, "the study's")
    for sub in (export, rebuild):
        sub.add_argument("--to", type=Path, required=True, metavar="PATH")
    for sub in (export, compare):
        sub.add_argument("--config", dest="judges", type=Path, metavar="FILE", help="the study's, if it has a judge")
    for sub in (export, chat):
        sub.add_argument("--trial", type=int, metavar="N", help="default: the selected one")
    for sub in (export, rebuild, chat, compare):
        sub.add_argument("--model", help="where the base model is, if it has moved")
        sub.add_argument("--trust-remote-code", action="store_true")


def _engine_commands(command: Any) -> None:
    generate = command("generate", "generation", "Batched generation to JSON Lines.", "model")
    generate.add_argument("prompts", metavar="PROMPTS", type=Path)
    generate.add_argument("--beams", type=_count, default=1, metavar="K")
    generate.add_argument("--batch-size", type=_count, metavar="N", help="a ceiling; default: planned per call")
    _sampling_flags(generate, "greedy")
    bench = command("bench", "generation", "Prefill and decode speed, and peak memory, per batch size.", "model")
    bench.add_argument("--batch-size", type=_count, nargs="+", action="extend", metavar="N", help="default: 1 8 32 128")
    bench.add_argument("--prompt-tokens", type=_count, default=64, metavar="N")
    scan = command("scan", "scanning", "Rank a model's over-used openers, closers, phrases and layouts.", "model")
    scan.add_argument("prompts", nargs="?", metavar="PROMPTS", type=Path, help="default: a built-in varied set")
    scan.add_argument("--replies", type=_count, default=300, metavar="N", help="how many to draw; default: 300")
    scan.add_argument("--top", type=_count, default=10, metavar="N", help="how many habits; default: 10")
    scan.add_argument("--language", default="en", metavar="CODE", help="of the replies; default: en")
    scan.add_argument("--json", action="store_true")
    scan.add_argument("--to", type=Path, metavar="RECIPE.toml", help="write a recipe that removes them")
    _sampling_flags(scan, "0.7")
    for sub, system in ((generate, ""), (scan, "You are a helpful assistant.")):
        sub.add_argument("--column", help="the column that holds the prompts")
        sub.add_argument("--system-prompt", default=system, metavar="TEXT", help="for rows that have none")
    for sub, tokens in ((generate, 100), (bench, 32), (scan, 100)):
        sub.add_argument("--max-new-tokens", type=_count, default=tokens, metavar="N")
        sub.add_argument("--prefill-chunk", type=_count, metavar="N")
        sub.add_argument("--max-memory", metavar="SIZE", help='such as "6GB"')
        sub.add_argument("--dtype", default="auto", choices=("auto", "bfloat16", "float16", "float32"))
        sub.add_argument("--revision")
        sub.add_argument("--quantize", choices=("4bit", "8bit"))
        sub.add_argument("--trust-remote-code", action="store_true")


def _sampling_flags(command: Any, default: str) -> None:
    command.add_argument("--temperature", type=float, metavar="T", help=f"0 is greedy; default: {default}")
    command.add_argument("--top-p", type=float, metavar="P")
    command.add_argument("--top-k", type=int, metavar="K", help="0 keeps every token")
    command.add_argument("--seed", type=int, metavar="S")


def _overrides(words: list[str]) -> dict[str, str]:
    overrides = {}
    while words:
        flag, equals, value = words.pop(0).partition("=")
        if not flag.startswith("--"):
            raise InputError("an argument has no flag before it; config keys are given as --key value")
        if not equals:
            if not words or words[0].startswith("--"):
                raise InputError(f"{flag} needs a value")
            value = words.pop(0)
        overrides[flag[2:].replace("-", "_")] = value
    return overrides
