"""`accelerate`, judged by the same model without it."""

import copy
import functools
import gc
import sysconfig
import weakref
from pathlib import Path

import pytest
import torch
import transformers

from octavo.formats import Scheme, quantize_activation, quantize_weight
from octavo.integrations import accelerate, conversion
from tests.support.measures import relative_error
from tests.support.models import WINDOWS, hub_model, mean_kl, save_random_model
from tests.support.padded import generated, load, on, padded, real_logits
from tests.support.reference_data import reference_path

FAMILIES = ["llama", "mistral", "gemma3_text", "qwen2", "qwen3", "qwen3_5_text"]
HYBRID = "qwen3_5_text"
BATCH = padded([30, 2, 11])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    @functools.cache
    def saved(family):
        return save_random_model(tmp_path_factory.mktemp(family), family, **WINDOWS.get(family, {}))

    return saved


def exactly_accelerated(model):
    """Unquantized and in FP32, where a mistake cannot hide among rounding errors."""
    return accelerate(model, quantization=None, backend="reference")


@pytest.mark.parametrize("attention", ["sdpa", "octavo"])
@pytest.mark.parametrize("family", FAMILIES)
def test_padded_batches_and_generate(folder, family, attention):
    theirs, ours = load(folder(family)), load(folder(family), attn_implementation=attention)
    assert exactly_accelerated(ours) is ours
    assert [name for name, module in ours.named_modules() if isinstance(module, torch.nn.Linear)] == ["lm_head"]
    for inputs in BATCH, padded([30, 2, 11], "right") | {"use_cache": False}:
        assert relative_error(real_logits(ours, inputs), real_logits(theirs, inputs)) < 1e-4
    (tokens, logits), (exact_tokens, exact) = generated(ours, BATCH), generated(theirs, BATCH)
    assert tokens == exact_tokens and relative_error(logits, exact) < 1e-4


@pytest.mark.parametrize(
    ("family", "rows", "options"),
    [
        (HYBRID, [2], {}),  # shorter than the convolution
        (HYBRID, [1, 1], {}),
        (HYBRID, [9, 4], {"num_beams": 2}),
        (HYBRID, [9, 4], {"cache_implementation": "static"}),
        (HYBRID, [9, 9], {"prefill_chunk_size": 2}),
        ("gemma3_text", [20, 4], {"cache_implementation": "static"}),
        ("mistral", [30, 4], {"cache_implementation": "static"}),
        ("llama", [9, 4], {"cache_implementation": "static"}),
        ("llama", [[5, 6, 7, 5, 6, 7, 5]], {"prompt_lookup_num_tokens": 2}),
    ],
)
def test_other_ways_to_generate(folder, family, rows, options):
    ours = exactly_accelerated(load(folder(family), attn_implementation="octavo"))
    tokens, logits = generated(ours, padded(rows), **options)
    exact_tokens, exact = generated(load(folder(family)), padded(rows), **options)
    assert tokens == exact_tokens and relative_error(logits, exact) < 1e-4


def test_a_hybrid_cache_counts_its_tokens_and_takes_drafts_back(folder):
    """As in assisted generation. The positions come from the cache, since the calls give none."""
    theirs, ours = load(folder(HYBRID)), exactly_accelerated(load(folder(HYBRID)))
    ids, cache = padded([16, [7] * 16])["input_ids"], transformers.DynamicCache(config=ours.config)
    if not hasattr(cache, "get_recurrent_states_to_keep"):
        pytest.skip("this transformers cannot take tokens back from a recurrent state")
    with torch.no_grad():
        pieces = [ours(ids[:, :7], cache=cache).logits]
        cache.activate_past_recording(recurrent_states_to_keep=3)
        for start, end, wrong in (7, 11, 2), (11, 12, 3), (12, 14, 1), (14, 16, 0):
            drafts = torch.nn.functional.pad(ids[:, start:end], (0, wrong), value=9)
            pieces.append(ours(drafts, cache=cache).logits[:, : end - start])
            cache.crop(-wrong)
        assert relative_error(torch.cat(pieces, 1), theirs(ids).logits) < 1e-4


def test_packed_sequences_start_afresh(folder):
    ours = exactly_accelerated(load(folder(HYBRID), attn_implementation="octavo"))
    rows = padded([7, 12])
    packed = {
        "input_ids": rows["input_ids"][rows["attention_mask"].bool()][None],
        "position_ids": torch.tensor([[*range(7), *range(12)]]),
        "cu_seq_lens_q": torch.tensor([0, 7, 19], dtype=torch.int32),
    }
    exact = real_logits(load(folder(HYBRID)), rows)
    assert relative_error(ours(**packed, use_cache=False).logits[0], exact) < 1e-4
    with pytest.raises(ValueError, match="use_cache=False"):
        ours(**packed)


def test_hidden_states_and_attention_weights_are_still_recorded(folder):
    theirs, ours = (load(folder(HYBRID), attn_implementation="eager") for _ in range(2))
    asked = padded([9]) | {"output_hidden_states": True, "output_attentions": True}
    found, exact = exactly_accelerated(ours)(**asked), theirs(**asked)
    assert len(found.attentions) == 1
    for name in "hidden_states", "attentions":
        assert relative_error(torch.stack(found[name]), torch.stack(exact[name])) < 1e-4


def test_a_multimodal_model_keeps_its_tower_and_sees_images(folder):
    text = transformers.AutoConfig.from_pretrained(folder("gemma3_text"))
    vision = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=32)
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=266
    )
    theirs = transformers.Gemma3ForConditionalGeneration(config).eval()
    torch.nn.init.normal_(theirs.model.multi_modal_projector.mm_input_projection_weight)
    ours = exactly_accelerated(copy.deepcopy(theirs))
    inputs = padded([[5, 266, 266, 266, 266, 6, 7]]) | {"pixel_values": torch.randn(1, 3, 32, 32)}
    inputs["token_type_ids"] = (inputs["input_ids"] == 266).long()
    assert relative_error(real_logits(ours, inputs), real_logits(theirs, inputs)) < 1e-4
    ours.set_attn_implementation({"text_config": "octavo"})
    words = padded([9, 4]) | {"token_type_ids": torch.zeros(2, 9, dtype=torch.long)}
    assert relative_error(real_logits(ours, words), real_logits(theirs, words)) < 1e-4
    with pytest.raises(ValueError, match="cannot express this mask"):  # an image's tokens see one another
        real_logits(ours, inputs)


def rounded(model, quantization):
    """transformers' own layers, on weights and inputs that are rounded as that format rounds them."""
    scheme = Scheme(quantization)
    for name, linear in model.model.named_modules():
        short = scheme.blocked and name.endswith(("in_proj_a", "in_proj_b"))
        if isinstance(linear, torch.nn.Linear) and scheme.fits(linear.in_features) and not short:
            linear.weight.data = quantize_weight(linear.weight.data, scheme).dequantize()
            if not scheme.four_bit:
                linear.register_forward_pre_hook(
                    lambda _, x: quantize_activation(x[0].flatten(0, 1), scheme).dequantize().view_as(x[0])
                )
    return model


@pytest.mark.parametrize("quantization", ["fp8", "int8", "fp8_block", "mxfp4"])
def test_a_format_costs_its_rounding_and_no_more(folder, quantization):
    ours = accelerate(load(folder(HYBRID)), quantization=quantization, backend="reference")
    expected = real_logits(rounded(load(folder(HYBRID)), quantization), BATCH)
    cost = mean_kl(real_logits(load(folder(HYBRID)), BATCH), expected)
    assert mean_kl(expected, real_logits(ours, BATCH)) < cost / 10


@pytest.mark.parametrize("family", [pytest.param("gemma3_text", marks=pytest.mark.gpu), HYBRID])
def test_the_gpu_kernels_in_prefill_and_decode(device, family, tmp_path):
    """In the interpreter where there is no GPU, and so on one layer of each kind."""
    kinds = ["linear_attention" if family == HYBRID else "sliding_attention", "full_attention"]
    folder = save_random_model(tmp_path, family, num_hidden_layers=2, layer_types=kinds)
    ours = load(folder, device, torch.bfloat16, attn_implementation="octavo")
    accelerate(ours, backend="auto" if device.type == "cuda" else "triton")
    inputs = padded([40, 25] if device.type == "cuda" else [4, 3])
    with torch.no_grad():
        ids, mask = on(device, inputs).values()
        first = ours(ids[:, :-1], attention_mask=mask[:, :-1])
        second = ours(ids[:, -1:], attention_mask=mask, past_key_values=first.past_key_values)
    exact = real_logits(load(folder), inputs)
    # In BF16 other values are rounded up and down, so only the size of the error can agree.
    cost = mean_kl(exact, real_logits(rounded(load(folder), "fp8"), inputs))
    assert mean_kl(exact, torch.cat([first.logits, second.logits], 1)[mask.bool()]) < 2 * cost
    assert mean_kl(load(folder)(**inputs).logits[:, -1].detach(), second.logits[:, 0]) < 4 * cost


@pytest.mark.parametrize("name", ["SmolLM2", "tiny-hybrid"])
def test_trained_models_on_a_left_padded_batch(device, name):
    """On a CPU the reference rounds the activations to FP8 as a GPU does, which the CPU kernels would not."""
    source = hub_model() if name == "SmolLM2" else reference_path(name)
    tokenizer, library = transformers.AutoTokenizer.from_pretrained(source), Path(sysconfig.get_path("stdlib"))
    texts = [(library / file).read_text(encoding="utf-8")[:2000] for file in ("textwrap.py", "bisect.py", "heapq.py")]
    inputs = padded([tokenizer.encode(text)[:count] for text, count in zip(texts, (96, 70, 33), strict=True)])
    model, on_gpu = load(source), device.type == "cuda"
    exact = real_logits(model, inputs)
    model = model.to(device, torch.bfloat16) if on_gpu else model
    model.set_attn_implementation("octavo")
    alone = mean_kl(exact, real_logits(model, inputs))
    both = mean_kl(exact, real_logits(accelerate(model, backend="auto" if on_gpu else "reference"), inputs))
    print(f"{name}: mean KL {alone:.2g} with our attention alone, {both:.2g} under accelerate")
    assert alone < 0.01 and both < 0.04


def test_each_layer_frees_its_weights_before_the_next_is_converted(folder, monkeypatch):
    model = load(folder(HYBRID), dtype=torch.bfloat16)
    before, head = model.get_memory_footprint(), model.lm_head.weight
    matrices = [[weakref.ref(w) for w in layer.parameters() if w.ndim == 2] for layer in model.model.layers]
    convert, alive = conversion._convert, []

    def counting(*arguments):
        convert(*arguments)
        alive.append([any(ref() is not None for ref in layer) for layer in matrices])

    monkeypatch.setattr(conversion, "_convert", counting)
    gc.disable()
    try:
        accelerate(model)
    finally:
        gc.enable()
    assert alive == [[False, True, True], [False, False, True], [False, False, False]]
    assert model.lm_head.weight is head and 0.5 < model.get_memory_footprint() / before < 0.65


class Adapted(torch.nn.Linear):
    pass


def adapt_last_layer(model):
    model.model.layers[-1].self_attn.v_proj.__class__ = Adapted


def rename_the_cache(model):
    """As a later transformers might. The cache would pass among the other keywords, unseen."""
    host = model.model.layers[-1].self_attn
    later = {"__module__": type(host).__module__, "forward": lambda self, hidden_states, memory, **options: None}
    host.__class__ = type("LaterAttention", (type(host),), later)


@pytest.mark.parametrize(
    ("family", "change", "options", "cause"),
    [
        ("qwen3_moe", None, {}, "does not know model type 'qwen3_moe'"),
        ("llama", None, {"quantization": "fp4"}, "quantization must be one of"),
        ("llama", None, {"backend": "hopper"}, "needs an H100"),
        ("llama", adapt_last_layer, {}, r"layers\.1\.self_attn\.v_proj, a .*Adapted"),
        ("llama", rename_the_cache, {}, "how LaterAttention takes its cache"),
        ("llama", lambda model: model.model.layers[-1].to("meta"), {}, "is on meta"),
        ("llama", lambda model: model.model.layers[-1].mlp.up_proj.half(), {}, "differs in device or dtype"),
        ("llama", lambda model: setattr(model.config, "hidden_act", "relu"), {}, "hidden_act must be one of"),
        ("llama", exactly_accelerated, {}, "accelerated already"),
    ],
)
def test_a_refused_model_is_left_untouched(folder, family, change, options, cause):
    model = load(folder(family))
    if change:
        change(model)
    modules, tensors = list(model.modules()), [*model.parameters(), *model.buffers()]
    with pytest.raises(ValueError, match=cause):
        accelerate(model, **options)
    assert modules == list(model.modules())
    assert list(map(id, tensors)) == list(map(id, [*model.parameters(), *model.buffers()]))


def test_what_is_no_transformers_model_is_refused():
    with pytest.raises(ValueError, match="not Linear"):
        accelerate(torch.nn.Linear(2, 2))


def test_what_would_spoil_an_accelerated_model_is_refused(folder, tmp_path):
    model = accelerate(load(folder("llama")), backend="reference")
    logits = real_logits(model, BATCH)
    assert model.to("cpu").float().eval() is model
    with pytest.raises(ValueError, match="before accelerate"):
        model.half()
    with pytest.raises(ValueError, match="cannot be saved"):
        model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="for inference"):
        model(**BATCH).logits.sum().backward()
    assert real_logits(model, BATCH).equal(logits) and real_logits(copy.deepcopy(model), BATCH).equal(logits)


def test_a_cast_that_would_miss_a_new_head_is_refused(folder):
    model = load(folder("qwen3_5")).bfloat16()
    accelerate(model, backend="reference").lm_head = torch.nn.Linear(model.config.hidden_size, 3)
    with pytest.raises(ValueError, match=r"lm_head\.weight.*by itself"):
        model.bfloat16()
    model.lm_head.bfloat16()
    assert model.bfloat16()(**BATCH).logits.shape[-1] == 3


@pytest.mark.parametrize("accelerated", ["", "model"])
def test_the_guards_hold_for_the_whole_and_for_its_parts(accelerated, folder, tmp_path):
    model = load(folder("llama"))
    model.save_pretrained(tmp_path)
    saved = real_logits(model, BATCH)
    accelerate(model.get_submodule(accelerated), backend="reference")
    logits = real_logits(model, BATCH)
    for part in model, model.model, model.model.layers, *model.model.layers[0].modules():
        with pytest.raises(ValueError, match="before accelerate"):
            part.half()
    for part in model, model.model:
        with pytest.raises(ValueError, match="cannot be saved"):
            part.save_pretrained(tmp_path)
    assert real_logits(model, BATCH).equal(logits) and real_logits(load(tmp_path), BATCH).equal(saved)
