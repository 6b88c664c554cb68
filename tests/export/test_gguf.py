import shutil

import pytest
import torch

import llama_cpp
import zoo
from deburr import InputError
from deburr.pipeline.exporting import export
from studies import run_study, write_study

pytestmark = pytest.mark.usefixtures("brief_studies")
PROMPT = list(range(20, 34))


def assert_llama_cpp_agrees(base, output, folder, **options):
    """With `transformers` on the merged export, and with the original at scale 0."""
    export(output, folder / "edit.gguf", format="gguf", model=str(base), **options)
    export(output, folder / "merged", model=str(base), **options)
    with torch.no_grad():
        models = zoo.load(base), zoo.load(folder / "merged")
        expected = [model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1) for model in models]
    flags = "--lora", folder / "edit.gguf", "-ctk", "f32", "-ctv", "f32", "-fa", "off"
    with llama_cpp.server(llama_cpp.convert(base, folder / "base.gguf"), *flags) as complete:
        for scale, logprobs in enumerate(expected):
            reply = complete(PROMPT, lora=[{"id": 0, "scale": scale}], n_predict=1, n_probs=40, logit_bias=[[500, 100]])
            best = reply["completion_probabilities"][0]["top_logprobs"]
            tokens, found = [one["id"] for one in best], torch.tensor([one["logprob"] for one in best])
            assert (found - logprobs[tokens]).abs().max() < 0.1 * (expected[0] - expected[1])[tokens].abs().max()


@pytest.mark.parametrize(
    ("family", "search"),
    [("llama", {"rank": 2}), ("qwen2", {"preserve_norms": True}), ("qwen3", {}), ("gpt2", {}), ("mixtral", {})],
)
def test_llama_cpp_gives_the_edit_s_logits(tiny, tmp_path, family, search):
    keys = {"search": search | {"method": "curve"}, "target__markers": ["re:e"], "max_new_tokens": 3}
    run_study(write_study(tmp_path, tiny(family)), study__trials=1, **keys)
    assert_llama_cpp_agrees(tiny(family), tmp_path / "out", tmp_path, scale=0.8)


def test_a_study_of_format_1_exports_too(tmp_path):
    folder = shutil.copytree(zoo.ROOT / "tests" / "fixtures" / "format-1", tmp_path / "study")
    assert_llama_cpp_agrees(folder / "base", folder / "out", tmp_path, trial=1)


def test_only_this_study_s_adapter_is_replaced(finished, config_file, tmp_path, command):
    output, file = finished[0].with_name("out"), tmp_path / "edit.gguf"
    assert [command("export", output, "--to", file, "--format", "gguf", "--trial", n)[0] for n in (0, 1)] == [0, 0]
    run_study(config_file, seed=5, study__trials=1)
    with pytest.raises(InputError, match="not an adapter of this study"):
        export(tmp_path / "out", file, format="gguf")
    file.write_bytes(b"GGUF, the user's own model")
    with pytest.raises(InputError, match="in the way"):
        export(output, file, format="gguf")
    with pytest.raises(InputError, match="is a folder"):
        export(output, tmp_path, format="gguf")


def test_a_family_that_cannot_be_mapped_is_refused_by_name(tiny, tmp_path):
    run_study(write_study(tmp_path, tiny("opt")), study__trials=1, target__markers=["re:e"], max_new_tokens=3)
    with pytest.raises(InputError, match="family opt cannot be mapped"):
        export(tmp_path / "out", tmp_path / "edit.gguf", format="gguf")
