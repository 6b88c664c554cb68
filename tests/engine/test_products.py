import pytest
import torch

from deburr.engine.cpu import products


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("outputs", "width"), [((64,), 32), ((128, 64, 64), 576), ((128,), 4160), ((50, 7), 30)])
@pytest.mark.parametrize("threads", [1, 3])
def test_a_product_is_right_and_the_same_for_any_rows_packed_or_not(dtype, outputs, width, threads):
    if not products.available(dtype):
        pytest.skip("this processor has no fast product in that dtype")
    torch.manual_seed(0)
    weights, inputs = [torch.randn(count, width).to(dtype) for count in outputs], torch.randn(45, width).to(dtype)
    bias = torch.randn(outputs[0]).to(dtype)
    product = products.Product(weights, [bias, *[None] * (len(outputs) - 1)])
    expected = inputs.double() @ torch.cat(weights).double().T
    expected[:, : len(bias)] += bias
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        whole = product(inputs)
        torch.testing.assert_close(whole.double(), expected, rtol=0.01, atol=0.01)
        for change in (product.pack, product.unpack):
            change()
            assert all(torch.equal(product(inputs[:rows]), whole[:rows]) for rows in (1, 2, 3, 5, 6, 7, 13, 44))
    finally:
        torch.set_num_threads(before)
