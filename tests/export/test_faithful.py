import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

import zoo
from deburr import DeburrError, InputError
from deburr.edit.projection import Projection, orthonormal
from deburr.export.folder import Destination
from deburr.model.writers import find_writers
from deburr.pipeline.exporting import export, rebuild
from deburr.pipeline.saved import SavedStudy
from studies import lines_of, run_study, weights, write_study

pytestmark = pytest.mark.usefixtures("brief_studies")
PROMPT = list(range(20, 34))
QUICK = {"study__trials": 1, "target__markers": ["re:e"], "search__first_layer": 0, "decoding__temperature": 0}


def tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def logprobs(model):
    with torch.no_grad():
        return model(input_ids=torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1)


def assert_three_forms_agree(model, folder):
    study = SavedStudy.read(folder / "out")
    subject = study.model().subject(study.edit(study.result.selected))
    (live,) = subject.read([PROMPT], [1], lambda _, logits: logits[0].log_softmax(-1))
    assert (live - logprobs(zoo.load(model))).abs().max() > 0.01
    torch.testing.assert_close(logprobs(zoo.load(folder / "out" / "model")), live, atol=5e-4, rtol=0)
    export(folder / "out", folder / "lora", format="lora")
    torch.testing.assert_close(
        logprobs(PeftModel.from_pretrained(zoo.load(model), folder / "lora")), live, atol=5e-4, rtol=0
    )


@pytest.mark.parametrize("family", zoo.ZOO)
def test_live_merged_and_adapter_agree(tiny, tmp_path, family):
    file = write_study(tmp_path, tiny(family), prompts=18)
    result = run_study(file, **QUICK, max_new_tokens=3, search__fit_steps=1)
    assert "scale" in result.selected.params  # it was fitted
    assert_three_forms_agree(tiny(family), tmp_path)
    before, after = tensors(tiny(family)), tensors(tmp_path / "out" / "model")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    outputs = ("down_proj", "w2", "output_linear", "o_proj", "out_proj")
    expected = {name for name in before if any(part in name for part in outputs) and "vision" not in name}
    assert changed >= {name for name in expected if not name.endswith(".bias")}
    assert len(changed) >= 8


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {"preserve_norms": True}),
        ("gpt_oss", {"preserve_norms": True, "rank": 2}),
        ("gemma2", {"directions": "shared", "rank": 3, "winsorize": 0.9, "method": "curve"}),
        ("llama", {"directions": "shared", "refine_directions": False, "orthogonalize": False}),
    ],
)
def test_every_kind_of_edit_agrees(tiny, tmp_path, family, options):
    run_study(
        write_study(tmp_path, tiny(family)), **QUICK, **{f"search__{key}": value for key, value in options.items()}
    )
    assert_three_forms_agree(tiny(family), tmp_path)
    if family == "gpt2":
        old, new = (
            tensors(folder)["transformer.h.2.mlp.c_proj.weight"] for folder in (tiny(family), tmp_path / "out/model")
        )
        torch.testing.assert_close(new.norm(dim=0), old.norm(dim=0))


def test_two_habits_share_one_edit_in_every_form(tiny, tmp_path):
    (tmp_path / "more.txt").write_text("\n".join(lines_of("advice.txt", 40)))
    targets = [
        {"name": "one", "prompts": str(tmp_path / "target.txt"), "markers": ["re:e"], "goal_rate": 0},
        {"name": "two", "prompts": str(tmp_path / "more.txt"), "markers": ["re:ing", "re:er"], "goal_rate": 1},
    ]
    result = run_study(write_study(tmp_path, tiny("llama")), target=targets, study__trials=7, search__first_layer=0)
    assert_three_forms_agree(tiny("llama"), tmp_path)
    best, complete = result.selected, [trial for trial in result.trials if trial.state == "complete"]
    assert best.rates.keys() == best.holdout.habits.keys() == best.verification.rates.keys() == {"one", "two"}
    assert best.number == min(complete, key=lambda trial: (trial.rates["one"], bool(trial.flags), trial.kl)).number
    assert best.goal_met == (best.rates["one"] == 0)
    strengths = [
        one["strength"] for one in json.loads((tmp_path / "out/model/deburr.json").read_text())["projections"].values()
    ]
    assert any(isinstance(each, list) and len(each) == 2 for each in strengths)


def test_behind_a_norm_the_direction_leaves_the_stream(tiny):
    model = zoo.load(tiny("gemma2"))
    writer, direction = find_writers(model, model.device)[1], orthonormal(torch.randn(1, 64))
    output = Projection(orthonormal(direction * writer.gain), 1.0).apply(torch.randn(5, 64))
    assert (model.model.layers[0].post_feedforward_layernorm(output) @ direction.T).abs().max() < 1e-4


def test_a_gentle_edit_survives_rounding_to_bfloat16():
    torch.manual_seed(0)
    weight, basis = torch.randn(2048, 256).bfloat16(), orthonormal(torch.randn(1, 2048))
    before, after = basis @ weight.float(), basis @ Projection(basis, 0.05).fold(weight, 0).float()
    assert float(1 - (after @ before.T) / (before @ before.T)) == pytest.approx(0.05, rel=0.05)


def test_a_block_that_cannot_be_edited_is_named(tiny):
    class Odd(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.matrix = torch.nn.Linear(64, 8), torch.nn.Parameter(torch.randn(8, 64))

        def forward(self, x):
            return self.inner(x) @ self.matrix

    model = zoo.load(tiny("llama"))
    model.model.layers[2].mlp = Odd()
    with pytest.raises(InputError, match="cannot edit model.layers.2.mlp.matrix"):
        find_writers(model, model.device)


def test_a_sharded_checkpoint_loses_nothing(tmp_path):
    model = zoo.save("llama", tmp_path / "base", torch.bfloat16, max_shard_size="150KB")
    index = json.loads((model / "model.safetensors.index.json").read_text())
    shard = model / index["weight_map"]["model.layers.3.mlp.down_proj.weight"]
    save_file(load_file(shard) | {"mtp.unknown": torch.arange(5)}, shard, {"format": "pt"})
    index["weight_map"]["mtp.unknown"] = shard.name
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    (model / "tokenizer.model").write_bytes(b"sentencepiece")
    (model / "pytorch_model.bin").write_bytes(b"unedited weights")
    (model / "README.md").write_text("---\nlicense: mit\n---\nThe base card.")
    run_study(write_study(tmp_path, model), study__trials=1)
    exported = tmp_path / "out" / "model"
    before, after = tensors(model), tensors(exported)
    assert {name: (t.dtype, t.shape) for name, t in before.items()} == {
        name: (t.dtype, t.shape) for name, t in after.items()
    }
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {
        f"model.layers.{n}.{part}.weight" for n in (1, 2, 3) for part in ("mlp.down_proj", "self_attn.o_proj")
    }
    for name in ("tokenizer.model", "tokenizer.json", "config.json", "model.safetensors.index.json"):
        assert (exported / name).read_bytes() == (model / name).read_bytes()
    assert not (exported / "pytorch_model.bin").exists()
    card = (exported / "README.md").read_text()
    assert all(text in card for text in ("license: mit", "safety refusals", "deburr rebuild", '"re:ing"'))
    assert str(tmp_path) not in card + (exported / "deburr.json").read_text()
    rebuild(exported / "deburr.json", tmp_path / "again", str(model))
    assert all(torch.equal(tensor, after[name]) for name, tensor in tensors(tmp_path / "again").items())


def test_only_our_own_folder_is_replaced_and_added_files_stay(finished, tiny, tmp_path):
    output = finished[0].with_name("out")
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(InputError, match="deburr did not write it"):
        export(output, tmp_path)
    with pytest.raises(InputError, match="base model's folder"):
        export(output, tiny("llama"))
    export(output, tmp_path / "model", trial=3, format="lora")
    (tmp_path / "model" / "notes.txt").write_text("mine")
    export(output, tmp_path / "model")
    assert weights(tmp_path) == weights(finished[0].with_name("out"))
    assert (tmp_path / "model" / "notes.txt").exists()
    assert not (tmp_path / "model" / "adapter_config.json").exists()


def test_a_wrong_export_is_caught_and_not_kept(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(Projection, "fold", lambda self, weight, axis: weight * 1.02)
    with pytest.raises(DeburrError, match="disagrees"):
        export(finished[0].with_name("out"), tmp_path / "model", verify=True)
    assert not (tmp_path / "model").exists()


def test_a_full_disk_leaves_the_earlier_export(finished, tmp_path, monkeypatch):
    output = finished[0].with_name("out")
    export(output, tmp_path / "model")
    earlier = weights(tmp_path)
    monkeypatch.setattr(Destination, "describe", lambda *_: open("/dev/full", "wb", 0).write(b"x"))  # noqa: SIM115
    with pytest.raises(OSError, match="No space"):
        export(output, tmp_path / "model", trial=3)
    assert weights(tmp_path) == earlier


def test_other_base_weights_are_refused(finished, tiny):
    with pytest.raises(InputError, match="other weights"):
        SavedStudy.read(finished[0].with_name("out")).model(str(tiny("qwen3")))


@pytest.mark.parametrize(
    "loading",
    [
        {"loading__quantize": "4bit"},
        {"loading__quantize": "8bit", "search__preserve_norms": True},
        {
            "loading__device_map": {
                "model.embed_tokens": "cpu",
                "model.layers": "disk",
                "model.norm": "cpu",
                "model.rotary_emb": "cpu",
                "lm_head": "cpu",
            }
        },
    ],
)
def test_quantised_and_offloaded_studies_export_the_original_weights(tiny, tmp_path, loading):
    result = run_study(write_study(tmp_path, tiny("llama")), study__trials=1, **loading)
    assert result.selected.verification is not None
    before, after = tensors(tiny("llama")), tensors(tmp_path / "out" / "model")
    assert torch.equal(before["model.layers.3.mlp.up_proj.weight"], after["model.layers.3.mlp.up_proj.weight"])
    change = after["model.layers.3.mlp.down_proj.weight"] - before["model.layers.3.mlp.down_proj.weight"]
    assert 0 < change.norm() < 0.3 * before["model.layers.3.mlp.down_proj.weight"].norm()


def test_a_quantised_source_is_offered_the_adapter_before_the_study(tiny, tmp_path):
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    model = shutil.copytree(tiny("llama"), tmp_path / "base")
    quantised = AutoModelForCausalLM.from_pretrained(
        tiny("llama"), quantization_config=BitsAndBytesConfig(load_in_4bit=True), device_map="cpu"
    )
    quantised.save_pretrained(model)
    file = write_study(tmp_path, model)
    with pytest.raises(InputError, match="stored quantised.*lora"):
        run_study(file)
    assert not (tmp_path / "out" / "study").exists()
    assert run_study(file, study__trials=1, export__format="lora").selected.verification is not None
    assert (tmp_path / "out" / "adapter" / "adapter_model.safetensors").exists()
