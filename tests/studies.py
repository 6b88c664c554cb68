"""Small studies on tiny models, run in this process or as the real command."""

import json
import re
import subprocess
import sys
import time

import deburr
from deburr.data.sets import arrange, sources_of
from deburr.data.sources import read_source
from deburr.pipeline.saved import SavedStudy
from zoo import ROOT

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


def write_study(folder, model, extra=""):
    folder.mkdir(exist_ok=True)
    (folder / "target.txt").write_text("\n".join(lines_of("favours.txt", 48)))
    (folder / "neutral.txt").write_text("\n".join(lines_of("questions.txt", 48)))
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
