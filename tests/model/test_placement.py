"""Where a model is put. The accelerator here is a stand-in that only answers questions."""

from types import SimpleNamespace

import pytest
import torch

from deburr.model import loading
from deburr.model.source import ModelSource
from studies import run_study, saved


class Placed(Exception):
    pass


@pytest.fixture
def placed(tiny, monkeypatch):
    """placed(free) is the device_map that two cards with so many bytes free would get, and the cards made current."""
    current = []

    def from_pretrained(*_, device_map, **__):
        raise Placed(device_map)

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setattr(torch.accelerator, "set_device_index", current.append)
    monkeypatch.setattr(loading, "_auto_class", lambda _: SimpleNamespace(from_pretrained=from_pretrained))

    def place(free):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free, free))
        with pytest.raises(Placed) as caught:
            loading.load_model(source, "bfloat16")
        return caught.value.args[0], current

    source = ModelSource.find(str(tiny("llama")))
    return place


def test_a_model_is_spread_only_if_it_does_not_fit_one_card(placed):
    assert placed(10**9) == ({"": torch.device("cuda")}, [])
    assert placed(10**6) == ("auto", [])


def test_each_launched_process_takes_its_own_card(placed, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert placed(10**6) == ({"": torch.device("cuda", 1)}, [1])


def test_later_commands_place_the_model_as_the_run_did_if_they_can(copy):
    run_study(copy, loading__device_map="cpu", loading__max_memory={"cpu": "5GB"})
    study = saved(copy)
    assert (study.model().loading.device_map, study.model().loading.max_memory) == ("cpu", {"cpu": 5 * 10**9})
    for elsewhere in ({"device_map": "cuda:99"}, {"device_map": {"": 99}}, {"max_memory": {"99": 1}}):
        study.result.placement = elsewhere
        assert study.model().loading.device_map is study.model().loading.max_memory is None
