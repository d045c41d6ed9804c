"""Packed and preshuffled projections are really taken, and change no value."""

import pytest
import torch

from octavo.formats import Scheme
from octavo.layers import linear
from octavo.ops.backends import Backend
from octavo.ops.gemm import arranged
from tests.support.models import random_tokens, save_random_model
from tests.support.stepping import load, logits_of


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("hybrid"), "qwen3_5")


@pytest.fixture
def products(monkeypatch):
    """The input and weight of every projection's product. None may quantize its own input."""
    calls = []

    def watched(x, weight, *rest, **options):
        calls.append((x, weight))
        return arranged.linear(x, weight, *rest, **options)

    monkeypatch.setattr(linear, "linear", watched)
    monkeypatch.setattr(arranged, "quantize_input", lambda *_, **__: pytest.fail("an input was quantized again"))
    return calls


def first_gdn_products(model, products, tokens):
    products.clear()
    logits_of(model, random_tokens(tokens))
    return [weight for x, weight in products if x is products[0][0]]


@pytest.mark.parametrize("quantization", [None, "fp8", "int8"])
def test_one_product_up_to_the_limit_and_two_views_of_its_weight_beyond(folder, products, quantization):
    model = load(folder, quantization=quantization)
    [packed] = first_gdn_products(model, products, 64)
    qkvz, ba = first_gdn_products(model, products, 65)
    assert [len(weight.values) for weight in (packed, qkvz, ba)] == [1568, 1536, 32]
    assert qkvz.values.data_ptr() == packed.values.data_ptr()
    assert ba.values.data_ptr() == packed.values[1536:].data_ptr()
    assert len(first_gdn_products(load(folder, quantization=quantization, pack_projections=False), products, 1)) == 2


def test_the_limit_is_tile_table_data(folder, products):
    model = load(folder, backend=Backend(overrides={"gdn.packing": {"packed": True}}))
    assert len(first_gdn_products(model, products, 65)) == 1


def test_parts_of_two_formats_share_one_activation(folder, products):
    weights = first_gdn_products(load(folder, quantization="fp8_block"), products, 1)
    assert [weight.scheme for weight in weights] == [Scheme.FP8_BLOCK, None]


@pytest.mark.parametrize("quantization", [None, "fp8", "fp8_block"])
def test_other_layers_take_four_products_at_any_size(tmp_path, products, quantization):
    model = load(save_random_model(tmp_path, "llama"), quantization=quantization)
    logits_of(model, random_tokens(66), decoded=1)
    assert len(products) == 2 * 4 * len(model.layers)


@pytest.mark.parametrize("quantization", ["fp8", "int8"])
@pytest.mark.parametrize("preshuffle", [True, False])
def test_per_row_products_are_preshuffled_and_their_inputs_come_padded(folder, products, quantization, preshuffle):
    for backend in Backend(), Backend("reference"):
        products.clear()
        logits_of(load(folder, quantization=quantization, preshuffle=preshuffle, backend=backend), random_tokens(3))
        assert {weight.shuffled for _, weight in products} == {preshuffle}
    # The CPU kernels alone take plain inputs.
    assert all(x.plain is None and x.quantized.values.shape[1] == weight.values.shape[1] for x, weight in products)


@pytest.mark.parametrize("switch", ["pack_projections", "preshuffle"])
def test_the_switches_change_no_value(folder, switch):
    on, off = (load(folder, dtype=torch.float32, quantization="int8", **{switch: value}) for value in (True, False))
    assert logits_of(on, random_tokens(9), decoded=1).equal(logits_of(off, random_tokens(9), decoded=1))
