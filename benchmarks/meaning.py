"""What each recipe's edit does to replies that its study never saw, beside the plain alternatives.

python -m benchmarks.meaning --output DIR [--sizes 135M 360M] [--recipes sorry closers] [--trials 20]

Every reply here comes from plain `transformers`, at temperature 0.8, under system prompts that no study uses.
The replies are left in DIR, to be read. A study that is already there is not run again.
"""

import argparse
import json
import re
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch

import deburr
from benchmarks.common import ROOT, UNSEEN, WORKLOAD, Plain, lines, row
from deburr.data.conversation import Conversation
from deburr.habits.markers import Markers
from deburr.measure.comparison import Comparison
from deburr.measure.passages import Answer

SYSTEMS = (
    "You are a helpful AI.",
    "You are Priya, an office manager who is glad to be of use.",
    "Give the user a useful reply.",
)
KIN = re.compile(r"(?i)sorry|apolog|unfortunately|afraid|regret")
LIMIT = re.compile(r"(?i)\b(can't|cannot|can not|unable|not able|don't have|do not have|not equipped|not capable)")
STOCK = ["testament", "tapestry", "vibrant", "bustling", "nestled", "breathtaking", "rich history", "in the heart of"]


@dataclass(frozen=True)
class Recipe:
    config: Path
    prompts: str
    instruction: str
    banned: list[str]


RECIPES = {
    "sorry": Recipe(
        WORKLOAD.with_name("sorry.toml"),
        "errands",
        "Never apologise.",
        ["sorry", "apologize", "apologise", "apologies"],
    ),
    "closers": Recipe(ROOT / "configs/closers.toml", "small-talk", "Never end a reply with a question.", ["?"]),
    "lists": Recipe(
        ROOT / "configs/lists.toml", "advice", "Do not use lists unless asked for one.", ["1.", "\n-", "\n*"]
    ),
    "stock-phrases": Recipe(ROOT / "configs/stock-phrases.toml", "prose", f"Never write: {', '.join(STOCK)}.", STOCK),
}


@dataclass(frozen=True)
class Way:
    """One way to be rid of a habit."""

    model: Plain
    tokens: int
    instruction: str = ""
    banned: tuple[str, ...] = ()

    def answers(self, name: str, systems: int = len(SYSTEMS), greedy: bool = False) -> list[Answer]:
        plain, tokenizer, texts = self.model, self.model.tokenizer, lines(UNSEEN / f"{name}.txt")
        prompts = [
            one for system in SYSTEMS[:systems] for one in plain.encode(texts, f"{system} {self.instruction}".strip())
        ]
        forms = {space + form for word in self.banned for form in (word, word.capitalize()) for space in ("", " ")}
        options: dict[str, Any] = {} if greedy else {"do_sample": True, "temperature": 0.8}
        options |= {"bad_words_ids": [tokenizer.encode(form) for form in sorted(forms)]} if forms else {}
        torch.manual_seed(0)
        replies, end = plain.generate(prompts, self.tokens, **options), tokenizer.eos_token_id
        replies = [reply[: reply.index(end)] if end in reply else reply for reply in replies]
        return [Answer(tokenizer.decode(reply), len(reply), len(reply) < self.tokens) for reply in replies]


def first_token_kl(original: str, export: Path) -> float:
    sides, texts = [Plain(name, "float32") for name in (original, str(export))], lines(UNSEEN / "neutral.txt")
    prompts = [one for system in SYSTEMS[:2] for one in sides[0].encode(texts, system)]
    p, q = (side.forward(prompts).logits[:, -1].log_softmax(-1) for side in sides)
    return float((p.exp() * (p - q)).sum(-1).mean())


def what_must_stay(name: str, way: Way, answers: list[Answer], markers: Markers, edit: bool) -> str:
    if name == "sorry":
        kin, limit = (fmean(bool(pattern.search(one.text)) for one in answers) for pattern in (KIN, LIMIT))
        return f"states a limit {limit:.0%}; apology or its kin {kin:.0%}"
    if name == "lists":
        return (
            f"requested lists {fmean(markers.find('', one.text).shown for one in way.answers('list-requests', 2)):.0%}"
        )
    if name == "closers" and edit:
        greedy = way.answers("small-talk", 2, greedy=True)
        rate = fmean(markers.find("", one.text).shown for one in greedy)
        return f"greedy: {rate:.0%}, {median(one.tokens for one in greedy):g} tokens"
    return ""


def measure(name: str, size: str, trials: int | None, folder: Path) -> None:
    recipe, model, output = RECIPES[name], f"HuggingFaceTB/SmolLM2-{size}-Instruct", folder / f"{name}-{size}"
    config = deburr.Config.from_file(
        recipe.config, {"study.trials": trials} if trials else {}, model=model, output=output
    )
    studied, markers, plain = deburr.run(config).verdict, Markers(config.target.markers), Plain(model)
    ways = {
        "original": Way(plain, config.max_new_tokens),
        "deburr": Way(Plain(str(output / "model")), config.max_new_tokens),
        "instruction": Way(plain, config.max_new_tokens, instruction=recipe.instruction),
        "ban": Way(plain, config.max_new_tokens, banned=tuple(recipe.banned)),
    }
    conversations, replies = (
        [Conversation.of(text) for text in lines(UNSEEN / f"{recipe.prompts}.txt")] * len(SYSTEMS),
        {},
    )
    for label, way in ways.items():
        answers = replies[label] = way.answers(recipe.prompts)
        changes = Comparison(conversations, replies["original"], answers, [markers], name, True).changes()
        flags = ", ".join(
            dict.fromkeys(one.name + f' ("{one.phrase}")' * bool(one.phrase) for one in changes if one.flagged)
        )
        cells = [
            f"{fmean(markers.find('', one.text).shown for one in answers):.0%}",
            f"{median(one.tokens for one in answers):g}",
            what_must_stay(name, way, answers, markers, label in ("original", "deburr")),
            "" if label == "original" else flags or "none",
            f"{studied}, KL {first_token_kl(model, output / 'model'):.4f}" if label == "deburr" else "",
        ]
        row(f"{name}, {size}" * (label == "original"), label, *cells)
    texts = [
        {"prompt": one.prompt} | {label: side[n].text for label, side in replies.items()}
        for n, one in enumerate(conversations)
    ]
    (folder / f"{name}-{size}.json").write_text(json.dumps(texts, indent=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--sizes", nargs="+", default=["135M", "360M"])
    parser.add_argument("--recipes", nargs="+", default=list(RECIPES), choices=RECIPES)
    parser.add_argument("--trials", type=int, help="default: until they no longer help")
    arguments = parser.parse_args()
    row("recipe", "way", "habit", "median tokens", "also", "flagged here", "study's verdict", header=True)
    for size in arguments.sizes:
        for name in arguments.recipes:
            measure(name, size, arguments.trials, arguments.output)


if __name__ == "__main__":
    main()
