"""Small studies on tiny models, run in this process or as the real command."""

import json
import re
import subprocess
import sys
import time

import deburr
from deburr import Reply
from deburr.data.sets import arrange, sources_of
from deburr.data.sources import read_source
from deburr.measure.evaluation import Evaluation
from deburr.pipeline.saved import SavedStudy
from deburr.study.stages import ORIGINAL
from zoo import ROOT

CASES = ROOT / "tests" / "fixtures" / "cases"
COMMAND = [sys.executable, "-m", "deburr"]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIG = """
model = {model}
output = "out"
max_new_tokens = 8
system_prompt = ""

[target]
prompts = "target.txt"
markers = ["re:ing", "re:er"]  # a random model writes these in about half of its replies

[neutral]
prompts = "neutral.txt"

[search]
fit_steps = 2
kl_tokens = 2

[study]
trials = 12
goal_rate = 0.3
"""


def lines_of(dataset, count):
    return (ROOT / "datasets" / dataset).read_text().splitlines()[:count]


def write_study(folder, model, extra="", prompts=48):
    folder.mkdir(exist_ok=True)
    (folder / "target.txt").write_text("\n".join(lines_of("favours.txt", prompts)))
    (folder / "neutral.txt").write_text("\n".join(lines_of("questions.txt", prompts)))
    (folder / "study.toml").write_text(CONFIG.format(model=json.dumps(str(model))) + extra)
    return folder / "study.toml"


def run_study(file, observer=None, **overrides):
    """Keyword `a__b` is the key `a.b`."""
    return deburr.run(
        deburr.Config.from_file(file, {key.replace("__", "."): value for key, value in overrides.items()}), observer
    )


def cli(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


def start(file, *flags, log):
    with log.open("w") as stream:
        return subprocess.Popen([*COMMAND, "run", str(file), *map(str, flags)], stdout=stream, stderr=stream)


def wait_for(log, text, process, count=1):
    """Returns whether the pattern came before the process ended."""
    deadline = time.monotonic() + 200
    while len(re.findall(text, log.read_text())) < count:
        assert time.monotonic() < deadline, log.read_text()
        if process.poll() is not None:
            return False
        time.sleep(0.005)
    return True


def scripted(engine, monkeypatch, script):
    """Makes `generate` answer with `script(index, prompt)`, token by token."""

    def generate(prompts, limit, decided=None, on_reply=None, **_):
        replies = []
        for index, prompt in enumerate(prompts):
            whole = engine.tokenizer.encode(script(index, engine.tokenizer.decode(prompt)))
            stop = next((n for n in range(1, limit + 1) if decided and decided(index, whole[:n])), limit)
            replies.append(Reply(whole[:stop], engine.decode(whole[:stop]), "length" if len(whole) > limit else "end"))
            if on_reply:
                on_reply(index, replies[-1])
        return replies

    monkeypatch.setattr(engine, "generate", generate)


def full_scores(study, model, trial):
    """On the search prompts, with no racing."""
    original, subject = study.stages.require(ORIGINAL), model.subject(study.edit(trial, model))
    evaluation = Evaluation(model.engine, study.task, "search", passages=original.passages)
    outcomes = {h.name: evaluation.checked_for_nonsense(h, evaluation.draw(subject, h)) for h in study.task.targets}
    own_flaws = {name: rates.own_flaws for name, rates in original.scores.habits.items()}
    divergences = evaluation.divergence.measure(subject)
    return evaluation.scores(subject, outcomes, own_flaws, divergences, evaluation.keep_rates(subject))


def sets_of(config):
    read = {name: read_source(source) for name, source in sources_of(config.prompt_sets).items()}
    return arrange(config.prompt_sets, read, config.system_prompt, config.seed)


def saved(file):
    return SavedStudy.read(file.with_name("out"))


def snapshot(folder):
    """Every file's bytes, and every folder."""
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def weights(output):
    return (output / "model" / "model.safetensors").read_bytes()
