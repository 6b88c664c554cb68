import numpy as np
import pytest
import torch

import zoo
from deburr import Engine
from deburr.engine.cpu import arrays, matmul, products
from deburr.model.loading import load_model
from deburr.model.source import ModelSource


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("outputs", "width"), [((64,), 32), ((128, 64, 64), 576), ((128,), 4160), ((50, 7), 30)])
@pytest.mark.parametrize("threads", [1, 3])
def test_a_product_is_right_and_the_same_for_any_rows_packed_or_not(dtype, outputs, width, threads):
    if not products.available(dtype):
        pytest.skip("this processor has no fast product in that dtype")
    torch.manual_seed(0)
    weights, inputs = [torch.randn(count, width).to(dtype) for count in outputs], torch.randn(45, width).to(dtype)
    bias = torch.randn(outputs[0]).to(dtype)
    loaded = torch.cat(weights)
    product = products.product(weights, [bias, *[None] * (len(outputs) - 1)])
    expected = inputs.double() @ torch.cat(weights).double().T
    expected[:, : len(bias)] += bias
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        whole = product(inputs)
        torch.testing.assert_close(whole.double(), expected, rtol=0.01, atol=0.01)
        for packed in (True, False):
            if isinstance(product, products.Direct):
                product.pack(packed)
            assert all(torch.equal(product(inputs[:rows]), whole[:rows]) for rows in (1, 2, 3, 5, 6, 7, 13, 44))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(torch.cat(weights), loaded)


@pytest.mark.parametrize("family", ["llama", "mixtral", "gemma2", "jamba"])
def test_the_weights_are_held_once_and_are_as_loaded_after_any_call(tiny, family):
    engine, loaded = Engine.load(tiny(family), "float32"), zoo.load(tiny(family)).state_dict()
    seen = []

    def fail(*_):
        seen.extend(torch.equal(value, loaded[name]) for name, value in engine.model.state_dict().items())
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        engine.generate([[20, 21, 22]], 8, on_reply=fail)
    assert all(seen) != (engine.runner.call.may_pack and matmul.available(torch.float32))
    assert all(torch.equal(value, loaded[name]) for name, value in engine.model.state_dict().items())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_head_that_is_also_the_embedding_can_be_packed(tmp_path, dtype):
    config = zoo.GEMMA | {"tie_word_embeddings": True}
    model = zoo.build("gemma2", config, zoo.tokenizer())
    model.resize_token_embeddings(1024, mean_resizing=False)
    model.save_pretrained(tmp_path), zoo.tokenizer().save_pretrained(tmp_path)
    ours, lent = Engine.load(tmp_path, dtype), Engine(zoo.load(tmp_path, getattr(torch, dtype)), zoo.tokenizer())
    assert ours.runner.call.may_pack == products.available(getattr(torch, dtype))
    assert not lent.runner.call.may_pack  # its memory is the caller's
    prompts = [[20, 21, 1023], [700, 64]]
    assert ours.generate(prompts, 8, temperature=2) == lent.generate(prompts, 8, temperature=2)


def test_weights_that_another_module_reads_are_not_packed(tiny):
    if not matmul.available(torch.float32):
        pytest.skip("nothing is packed on this processor")
    model = load_model(ModelSource.find(str(tiny("llama"))), "float32")
    read = model.model.layers[0].mlp.down_proj
    model.model.norm.register_forward_hook(lambda _, __, output: output + read.weight[:, 1] / 100)
    assert not Engine(model, zoo.tokenizer()).runner.call.may_pack


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("threads", [1, 3])
def test_experts_share_a_product_however_their_rows_fall(dtype, threads, monkeypatch):
    if not matmul.available(dtype):
        pytest.skip("this processor has no kernel of ours in that dtype")
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    torch.manual_seed(0)
    stack, counts = torch.randn(7, 128, 64).to(dtype), [0, 1, 13, 0, 0, 6, 0]
    inputs, product = torch.randn(sum(counts), 64).to(dtype), products.Direct([stack])
    expected = torch.cat([rows.double() @ weight.double().T for rows, weight in zip(inputs.split(counts), stack)])
    for packed in (False, True):
        product.pack(packed)
        found = arrays.tensor(product.on_array(arrays.array(inputs), np.cumsum([0, *counts])))
        torch.testing.assert_close(found.double(), expected, rtol=0.01, atol=0.01)
