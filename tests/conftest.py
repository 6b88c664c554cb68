import os

# Test processes run side by side, one to a core.
os.environ.update(
    OMP_NUM_THREADS="1", NUMBA_NUM_THREADS="1", HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error"
)

import gc
import logging
import shutil
import signal
from functools import cache

import pytest

import zoo
from deburr.cli.main import main
from deburr.data.sources import built_in
from studies import run_study, write_study


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Every simulated shortage of memory collects garbage, which would walk all the libraries' objects."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(name) is the folder of that family's model."""
    return cache(lambda name: zoo.save(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def config_file(tiny, tmp_path):
    return write_study(tmp_path, tiny("llama"))


@pytest.fixture(scope="session")
def finished(tiny, tmp_path_factory):
    """An undisturbed study's config file and result. Tests that change its output copy it first."""
    file = write_study(tmp_path_factory.mktemp("finished"), tiny("llama"))
    return file, run_study(file)


@pytest.fixture
def copy(finished, tmp_path):
    """The finished study, moved with its config and prompts."""
    return shutil.copytree(finished[0].parent, tmp_path / "moved") / "study.toml"


@pytest.fixture
def few_prompts(monkeypatch):
    """For tests that do not turn on how many prompts a study adds to the user's. `finished` has them all."""
    monkeypatch.setattr("deburr.measure.variation.built_in", lambda name: built_in(name)[:10])
    for name, count in {
        "measure.variation._COPIES": 2,
        "measure.variation._EXCHANGES": 4,
        "measure.variation._ASKED_PROBES": 8,
        "measure.requests._TRIED": 2,
        "measure.verdict._SAMPLED": 16,
        "measure.verdict._ASKED": 8,
        "fit.material._HELD_SAMPLE": 24,
        "fit.material._ASKED_SAMPLE": 12,
    }.items():
        monkeypatch.setattr(f"deburr.{name}", count)


@pytest.fixture
def brief_studies(few_prompts, monkeypatch):
    """With no report either, which has tests of its own."""
    monkeypatch.setattr("deburr.pipeline.run.report", lambda output: None)


@pytest.fixture
def command(capsys):
    """Runs the command line in this process, and returns its exit code, output and errors."""

    def run(*arguments):
        handlers = [(number, signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGTERM)]
        with pytest.raises(SystemExit) as caught:
            main(list(map(str, arguments)))
        for pair in handlers:
            signal.signal(*pair)
        logging.getLogger("deburr").handlers, logging.getLogger("deburr").propagate = [], True
        return caught.value.code, *capsys.readouterr()

    return run
