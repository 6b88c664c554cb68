"""Checkpoints with the files, config keys and tensor names that makers publish, at a tiny size."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import zoo
from deburr import Engine, InputError
from deburr.edit.projection import Projection
from deburr.pipeline.exporting import export
from studies import SMOL, run_study, saved, write_study

pytestmark = pytest.mark.usefixtures("brief_studies")
PROMPT = list(range(20, 34))
QUICK = {"study__trials": 1, "target__markers": ["re:e"], "max_new_tokens": 3, "search__fit_steps": 1}
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def edit_json(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def quantised(source, folder, chosen, quantise, config):
    """The published layout, and a plain checkpoint with the same values."""
    stored, plain = {}, load_file(source / "model.safetensors")
    for name, weight in dict(plain).items():
        parts, plain[name] = quantise(name, weight) if chosen(name) else ({name: weight}, weight)
        stored |= parts
    for name, tensors in (("published", stored), ("plain", plain)):
        shutil.copytree(source, folder / name)
        save_file(
            {k: v.contiguous() for k, v in tensors.items()}, folder / name / "model.safetensors", {"format": "pt"}
        )
    edit_json(folder / "published" / "config.json", quantization_config=config)
    return folder / "published", folder / "plain"


def mxfp4(tiny, folder):
    def quantise(name, weight):
        experts, inputs, outputs = weight.shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=torch.Generator().manual_seed(0))
        parts = {
            f"{name}_blocks": (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8),
            f"{name}_scales": torch.full(codes.shape[:3], 123, dtype=torch.uint8),
        }
        return parts, FP4[codes].flatten(2).mT / 16

    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    return quantised(
        tiny("gpt_oss"), folder, lambda name: "experts" in name and name.endswith("proj"), quantise, config
    )


def fp8(tiny, folder):
    def quantise(name, weight):
        codes = (weight * 64).to(torch.float8_e4m3fn)
        scales = torch.full([size // 16 for size in weight.shape], 1 / 64)
        return {name: codes, f"{name}_scale_inv": scales}, codes.float() / 64

    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    config["modules_to_not_convert"] = ["vision_tower", "multi_modal_projector", "lm_head"]
    return quantised(
        tiny("gemma3"), folder, lambda n: "vision" not in n and n.endswith("proj.weight"), quantise, config
    )


def w4a16(tiny, folder):
    def quantise(name, weight):
        codes = (weight * 16).round().clamp(-8, 7)
        words = ((codes + 8).long().unflatten(1, (-1, 8)) << 4 * torch.arange(8)).sum(-1)
        parts = {
            f"{name}_packed": words.to(torch.int32),
            f"{name}_scale": torch.full((len(weight), weight.shape[1] // 32), 1 / 16),
            f"{name}_shape": torch.tensor(weight.shape),
        }
        return parts, codes / 16

    scheme = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
    config = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": scheme}},
    }
    return quantised(tiny("llama"), folder, lambda name: name.endswith("proj.weight"), quantise, config)


@pytest.mark.parametrize("layout", [mxfp4, fp8, w4a16])
def test_a_quantised_checkpoint_is_studied_by_its_values_and_gives_an_adapter(tiny, tmp_path, layout):
    published, plain = layout(tiny, tmp_path)
    (reply,) = Engine.load(published, "float32").generate([PROMPT], 8)
    assert reply.tokens == zoo.generate_alone(zoo.load(plain), PROMPT, 8)
    result = run_study(write_study(tmp_path, published), **QUICK, export__format="lora")
    assert result.selected.verification.kl_from_live_edit < 1e-4


@pytest.mark.parametrize("layout", [fp8, w4a16])
def test_a_merge_that_cannot_be_made_is_refused_before_the_study(tiny, tmp_path, layout):
    with pytest.raises(InputError, match="stored quantised.*lora"):
        run_study(write_study(tmp_path, layout(tiny, tmp_path)[0]), **QUICK)
    assert not (tmp_path / "out" / "study").exists()


def test_what_is_stored_plain_is_merged_and_the_rest_is_named(tiny, tmp_path):
    published, _ = mxfp4(tiny, tmp_path)
    result = run_study(write_study(tmp_path, published), **QUICK)
    before, after = (load_file(folder / "model.safetensors") for folder in (published, tmp_path / "out" / "model"))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {f"model.layers.{layer}.self_attn.o_proj.weight" for layer in (1, 2, 3)}
    assert any("mlp.experts" in note and "left alone" in note for note in result.notes)


def test_an_adapter_config_beside_the_weights_is_not_loaded(tiny, tmp_path):
    base = shutil.copytree(tiny("llama"), tmp_path / "base")
    leftover = {"peft_type": "LORA", "base_model_name_or_path": "gone", "r": 4, "target_modules": ["o_proj"]}
    (base / "adapter_config.json").write_text(json.dumps(leftover))
    assert Engine.load(base).generate([PROMPT], 8)[0].tokens == zoo.generate_alone(zoo.load(tiny("llama")), PROMPT, 8)
    assert run_study(write_study(tmp_path, base), **QUICK).selected.verification is not None
    assert not (tmp_path / "out" / "model" / "adapter_config.json").exists()


@pytest.mark.parametrize("name", ["check", "run"])
def test_an_export_that_would_be_wrong_is_found_before_the_study(config_file, command, monkeypatch, name):
    monkeypatch.setattr(Projection, "fold", lambda self, weight, axis: weight)
    code, _, errors = command(name, config_file)
    assert code == 2 and "a trial merged export" in errors
    assert not list(config_file.parent.rglob("study")) + list(config_file.parent.rglob(".deburr-*"))


def test_an_adapter_for_an_image_text_class_loads_as_it_declares(tmp_path):
    from peft import AutoPeftModel

    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    config = {"text_config": zoo.GQA | zoo.DELTA, "vision_config": vision, "tie_word_embeddings": False}
    zoo.build("qwen3_5", config, zoo.tokenizer()).save_pretrained(tmp_path / "base")
    zoo.tokenizer().save_pretrained(tmp_path / "base")
    file = write_study(tmp_path, tmp_path / "base")
    result = run_study(file, **QUICK, export__format="lora")
    edit_json(tmp_path / "out/adapter/adapter_config.json", base_model_name_or_path=str(tmp_path / "base"))
    with torch.no_grad():
        logits = AutoPeftModel.from_pretrained(tmp_path / "out/adapter")(input_ids=torch.tensor([PROMPT])).logits
    study = saved(file)
    (live,) = study.model().subject(study.edit(result.selected)).read([PROMPT], [1], lambda _, rows: rows[0])
    torch.testing.assert_close(logits[0, -1], live, atol=1e-3, rtol=0)


def test_tekken_json_does_not_displace_the_template(tiny, tmp_path):
    import mistral_common

    base = shutil.copytree(tiny("mistral"), tmp_path / "base")
    shutil.copy(f"{mistral_common.__path__[0]}/data/tekken_240718.json", base / "tekken.json")
    assert Engine.load(base).generate(["Hello"], 8) == Engine.load(tiny("mistral")).generate(["Hello"], 8)


@pytest.mark.parametrize("beams", [1, 3])
def test_suppressed_tokens_are_never_drawn(tiny, tmp_path, beams):
    base = shutil.copytree(tiny("llama"), tmp_path / "base")
    usual = Engine.load(base).generate([PROMPT], 8, beams=beams)[0].tokens
    edit_json(base / "generation_config.json", suppress_tokens=usual)
    engine = Engine.load(base)
    assert engine.generate([PROMPT], 8, beams=beams)[0].tokens == zoo.generate_alone(zoo.load(base), PROMPT, 8, beams)
    drawn = engine.generate([PROMPT] * 40, 2, temperature=0.5, top_p=0.9)
    assert not {token for reply in drawn for token in reply.tokens} & set(usual)
    assert torch.equal(engine.logprobs([PROMPT]), Engine.load(tiny("llama")).logprobs([PROMPT]))


def python(code, **variables):
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_offline_with_a_cache_that_lacks_files_which_loading_does_not_need(tmp_path):
    from huggingface_hub import constants

    from deburr.model.source import ModelSource

    snapshot = ModelSource.find(SMOL).folder
    repository = snapshot.parents[1].relative_to(constants.HF_HUB_CACHE)
    shutil.copytree(snapshot.parents[1], tmp_path / repository, symlinks=True, copy_function=os.symlink)
    (tmp_path / repository / "snapshots" / snapshot.name / "README.md").unlink()
    find = f"from deburr.model.source import ModelSource; print(ModelSource.find({SMOL!r}).revision)"
    assert python(find, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path)).strip() == snapshot.name


def test_kernels_run_where_nothing_can_be_cached():
    code = "import torch; from deburr.engine.logits import best_tokens; print(best_tokens(torch.eye(32)[3:5]))"
    nowhere = {"HOME": "/dev/null/home", "XDG_CACHE_HOME": "/dev/null/cache"}
    assert python(code, NUMBA_CACHE_LOCATOR_CLASSES="UserWideCacheLocator", **nowhere).strip() == "[3, 4]"


def test_the_card_of_an_edit_of_an_export_has_the_whole_chain(finished, tiny, tmp_path):
    export(finished[0].with_name("out"), tmp_path / "first")
    run_study(write_study(tmp_path / "a", tmp_path / "first"), **QUICK)
    run_study(write_study(tmp_path / "b", tmp_path / "a/out/model"), **QUICK | {"target__markers": ["re:a"]})
    card = (tmp_path / "b/out/model/README.md").read_text()
    assert all(text in card for text in (f"Edit 1, of {tiny('llama').name}", '"re:ing"', "Edit 2, of first", '"re:a"'))


def test_beams_on_minimax_are_those_of_transformers_without_its_cache():
    """With its cache, `transformers` does not reorder the linear layers' state when beams change places."""
    layers = {"num_local_experts": 4, "head_dim": 16, "layer_types": ["linear_attention", "full_attention"] * 2}
    model = zoo.build("minimax", zoo.MOE | layers | {"block_size": 8}, zoo.tokenizer())
    (reply,) = Engine(model, zoo.tokenizer()).generate([PROMPT], 8, beams=3)
    expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=8, num_beams=3, use_cache=False)
    assert reply.tokens == expected[0, len(PROMPT) :].tolist()
