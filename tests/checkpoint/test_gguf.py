"""Small random models as GGUF files, beside transformers on the same weights."""

import itertools
import logging
import struct

import gguf
import numpy as np
import pytest
import torch

from octavo import LLM, SamplingParams
from octavo.bench.tuning import _load_layers
from octavo.bench.tuning.trials import Limits, trials
from octavo.checkpoint import open_checkpoint
from octavo.checkpoint.gguf import header, matrix
from octavo.engine.config import EngineConfig
from octavo.ops.backends import Backend
from octavo.ops.tiles import architecture_table
from tests.models.test_mtp import draft
from tests.support.gguf_files import Converter, Type
from tests.support.measures import relative_error
from tests.support.models import edit_config, mean_kl, oracle, random_tokens, save_random_model
from tests.support.mtp import save_mtp_model
from tests.support.stepping import load, logits_of

TOKENS = random_tokens(24)
# torch's own ops, which compile nothing.
EXACT = {"dtype": torch.float32, "backend": Backend("reference")}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
    return Converter(save_random_model(tmp_path_factory.mktemp("llama"), "llama", tokenizer=True, **sizes))


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "qwen3_5"])
def test_an_unquantized_file_equals_the_checkpoint_that_it_came_from(tmp_path, family):
    folder = save_random_model(tmp_path, family)
    model = load(Converter(folder).write(tmp_path / "model.gguf"), **EXACT)
    assert relative_error(logits_of(model, TOKENS), oracle(folder).logits(TOKENS)) < 1e-4


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_mix_of_all_types_stays_quantized_and_follows_its_dequantized_weights(tmp_path, monkeypatch, family):
    monkeypatch.setattr(matrix, "_CPU_SEGMENT_ELEMENTS", 256 * 104)  # cuts through heads
    converter = Converter(
        save_random_model(tmp_path, family, hidden_size=256, intermediate_size=160, num_attention_heads=4)
    )
    types = {"token_embd": "Q6_K", "attn_v": "Q2_K", "attn_output": "MXFP4", "ssm_out": "Q5_K", "ffn_down": "Q5_0"}
    types |= {"ffn_gate": "Q3_K", "ffn_up": "Q4_0", "output": "Q8_0"}
    path = converter.write(tmp_path / "model.gguf", lambda name: types.get(name.split(".")[-2], "Q4_K"))
    model = load(path, **EXACT)
    assert model.weight_bytes < 1.03 * path.stat().st_size
    assert relative_error(logits_of(model, TOKENS, decoded=2), converter.oracle(path).logits(TOKENS)) < 0.05


def joining(*groups):
    """As the converter does by default for GDN's projections, and for attention's under --fuse-qkv."""

    def change(writer):
        stored = writer.tensors[0]
        for (joined, *parts), layer, suffix in itertools.product(groups, range(3), ("weight", "bias")):
            if f"blk.{layer}.{parts[-1]}.{suffix}" in stored:
                pieces = [stored.pop(f"blk.{layer}.{part}.{suffix}") for part in parts]
                values = np.concatenate([piece.tensor for piece in pieces])
                writer.add_tensor(f"blk.{layer}.{joined}.{suffix}", values, raw_dtype=pieces[0].dtype)

    return change


@pytest.mark.parametrize(("family", "kind"), [("llama", "F16"), ("qwen3_5_text", "Q8_0")])
def test_joined_projections_give_what_they_give_apart(tmp_path, family, kind):
    converter = Converter(save_random_model(tmp_path, family, hidden_size=96))
    change = joining(
        ("attn_qkv_gate", "attn_qkv", "attn_gate"),
        ("ssm_beta_alpha", "ssm_beta", "ssm_alpha"),
        ("attn_qkv", "attn_q", "attn_k", "attn_v"),
    )
    apart = converter.write(tmp_path / "apart.gguf", lambda name: kind)
    joined = converter.write(tmp_path / "joined.gguf", lambda name: kind, change=change)
    assert not [name for name in header.read_headers(joined)[1] if ".attn_v." in name or ".ssm_alpha." in name]
    assert torch.equal(*(logits_of(load(path, **EXACT), TOKENS) for path in (apart, joined)))


def test_an_older_file_s_stretched_positions_are_followed(tmp_path):
    folder = save_random_model(tmp_path, "qwen2", rope_parameters={"rope_type": "linear", "factor": 4.0})
    path = Converter(folder).write(tmp_path / "model.gguf", change=setting("qwen2.rope.scale_linear", 4.0, "float32"))
    assert relative_error(logits_of(load(path, **EXACT), TOKENS), oracle(folder).logits(TOKENS)) < 1e-4


def test_overrides_restore_the_window_that_a_mistral_file_lacks(tmp_path):
    folder = save_random_model(tmp_path, "llama", attention_bias=False, mlp_bias=False)
    path, window = Converter(folder).write(tmp_path / "model.gguf"), {"model_type": "mistral", "sliding_window": 5}
    edit_config(folder, architectures=["MistralForCausalLM"], **window)
    logits = logits_of(load(path, hf_overrides=window, **EXACT), TOKENS)
    assert relative_error(logits, oracle(folder).logits(TOKENS)) < 1e-4


def test_the_mtp_head_drafts_as_the_checkpoint_s_does(tmp_path):
    folder = save_mtp_model(tmp_path, "qwen3_5", hidden_size=128)
    path = Converter(folder).write(tmp_path / "model.gguf", lambda name: "Q8_0")
    ours, exact = (draft(load(model, mtp=True, **EXACT), TOKENS, 9) for model in (path, folder))
    assert max(map(relative_error, ours, exact)) < 0.06


def test_a_rarer_type_is_expanded_with_a_note_of_its_memory(llama, tmp_path, caplog):
    path = llama.write(tmp_path / "model.gguf", lambda name: "Q5_1" if "attn_q" in name else "F16")
    with caplog.at_level(logging.WARNING, "octavo"):
        model = load(path, **EXACT)
    assert "Q5_1, so 2 tensors are expanded to float32: they take 0.1 MB in place of 0.0 MB" in caplog.text
    assert relative_error(logits_of(model, TOKENS), llama.oracle(path).logits(TOKENS)) < 1e-4


def test_gguf_decodes_every_type_that_is_expanded():
    for name in header.EXPANDED_TYPES:
        columns, size = gguf.GGML_QUANT_SIZES[Type[name]]
        assert gguf.dequantize(np.zeros((1, size), np.uint8), Type[name]).shape == (1, columns)


def test_only_an_unquantized_file_is_quantized_while_loading(llama, tmp_path):
    model = load(llama.write(tmp_path / "plain.gguf", lambda name: "BF16"), quantization="int8", **EXACT)
    assert 0 < mean_kl(oracle(llama.folder).logits(TOKENS), logits_of(model, TOKENS)) < 0.01
    assert model.layers[0].mlp.down.packs[0].weight.values.dtype == torch.int8
    with pytest.raises(ValueError, match=r"needs an unquantized checkpoint.*Q8_0"):
        load(llama.write(tmp_path / "small.gguf", lambda name: "Q8_0"), quantization="int8")


def test_a_split_file_opens_by_any_part_and_a_missing_one_is_named(llama, tmp_path):
    llama.write(tmp_path / "modèle 1.gguf", split_max_tensors=14)
    first, second, third = sorted(tmp_path.iterdir())
    assert relative_error(logits_of(load(second, **EXACT), TOKENS), oracle(llama.folder).logits(TOKENS)) < 1e-4
    third.write_bytes(second.read_bytes())
    with pytest.raises(ValueError, match=r"split\.no is 1, but it must be 2"):
        open_checkpoint(first)
    third.unlink()
    with pytest.raises(ValueError, match=r"00003-of-00003\.gguf: No such file"):
        open_checkpoint(first)
    with pytest.raises(ValueError, match="one of 3 parts"):
        open_checkpoint(first.rename(tmp_path / "renamed.gguf"))


def test_the_engine_takes_all_it_needs_from_the_file_whatever_its_name(llama, tmp_path):
    (tmp_path / "generation_config.json").write_text("of another model")
    path = llama.write(tmp_path / "sha256-0f", change=lambda writer: writer.add_sampling_temp(0.0))
    chat, results = [{"role": "user", "content": "Grüße 🙂"}], []
    for model, params in (path, None), (llama.folder, SamplingParams(temperature=0)):
        with LLM(model, device="cpu", backend="reference", max_model_len=48) as llm:
            [result] = llm.chat(chat, params)
            results.append((result.prompt_token_ids, result.outputs[0].text))
    assert results[0] == results[1]


def test_tuning_tries_the_file_s_own_types(llama, tmp_path):
    path = llama.write(tmp_path / "model.gguf", lambda name: "Q4_0" if "ffn_down" in name else "F16")
    backend, device = Backend("reference"), torch.device("cpu")
    layers, limits = _load_layers(EngineConfig(str(path), max_num_batched_tokens=8), backend, device)
    [trial] = [trial for trial in trials(layers, limits, backend.table(device), device) if "mmq." in trial.kernels]
    assert trial.name == "Q4_0 product, 64 x 96"
    assert trial.cases[0]().runs[0](backend)[0].shape == (8, 64)
    on_hopper = trials(layers, Limits(512, 1, 48), architecture_table("sm_90"), device)
    assert [own.max_tokens for own in on_hopper if own.name == trial.name] == [8, 16, 32, 64, 128, 224, 256, 512]


def setting(key, value, kind="string"):
    return lambda writer: getattr(writer, f"add_{kind}")(key, value)


def adding(name, values, kind=None):
    return lambda writer: writer.add_tensor(name, values, raw_dtype=kind)


def replacing(name, values):
    return lambda writer: (writer.tensors[0].pop(name), values is None or writer.add_tensor(name, values))


BAD_CONTENTS = {
    "'gemma2'.*llama, qwen2, qwen3, qwen35": setting("general.architecture", "gemma2"),
    "general.type is 'adapter'": setting("general.type", "adapter"),
    "expert_count is 8": setting("llama.expert_count", 8, "uint32"),
    "head_count is 0": setting("llama.attention.head_count", 0, "uint32"),
    r"head_count_kv is \[1, 2\]": setting("llama.attention.head_count_kv", [1, 2], "array"),
    "scaling.type is 'longrope'": setting("llama.rope.scaling.type", "longrope"),
    "scaling.alpha is 2": setting("llama.rope.scaling.alpha", 2.0, "float32"),
    "does not run rotated weights": setting("prism.hadamard.version", 1, "uint32"),
    "attn_qkv.weight' in model.gguf .* implies 256 rows": adding("blk.0.attn_qkv.weight", np.ones((8, 64), np.float32)),
    "unsupported type Q1_0; Octavo runs F32.*Q4_K": adding("odd", np.zeros((1, 18), np.uint8), Type.Q1_0),
    "extra tensors.*ffn_up.scale": adding("blk.0.ffn_up.scale", np.ones(1, np.float32)),
    "up_proj.weight' is missing": replacing("blk.1.ffn_up.weight", None),
    "'blk.0.attn_q.weight' in model.gguf has shape": replacing("blk.0.attn_q.weight", np.ones((8, 64), np.float32)),
    "rope_freqs.weight' holds": replacing("rope_freqs.weight", np.zeros(32, np.float32)),
}


@pytest.mark.parametrize("cause", BAD_CONTENTS)
def test_what_cannot_run_is_refused_by_name(llama, tmp_path, cause):
    with pytest.raises(ValueError, match=cause):
        load(llama.write(tmp_path / "model.gguf", change=BAD_CONTENTS[cause]))


def patched(after, skip, layout, value):
    def patch(data):
        struct.pack_into(layout, data, data.index(after) + len(after) + skip, value)
        return data

    return patch


BAD_BYTES = {
    "Git LFS pointer": lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0f\nsize 9\n",
    "does not start with": lambda data: b"",
    "truncated: tensor": lambda data: data[:-100],
    "truncated: its header claims": lambda data: data[:2000],
    "version 7": patched(b"GGUF", 0, "<I", 7),
    "big-endian": patched(b"GGUF", 0, ">I", 3),
    "tensors, and at most": patched(b"GGUF", 4, "<Q", 1 << 60),
    "keys, and at most": patched(b"GGUF", 12, "<Q", 1 << 60),
    "entries in an array": patched(b"tokenizer.ggml.token_type", 8, "<Q", 1 << 62),
    "header claims 1,099": patched(b"tokenizer.ggml.tokens", 16, "<Q", 1 << 40),
    "array of arrays": patched(b"tokenizer.ggml.tokens", 4, "<I", 9),
    "unsupported type 105": patched(b"token_embd.weight", 20, "<I", 105),
}


@pytest.mark.parametrize("cause", BAD_BYTES)
def test_a_damaged_file_is_refused_with_its_cause(llama, tmp_path, cause):
    path = llama.write(tmp_path / "MODEL.GGUF")
    path.write_bytes(BAD_BYTES[cause](bytearray(path.read_bytes())))
    with pytest.raises(ValueError, match=cause):
        open_checkpoint(path)


def test_any_damage_to_a_header_is_harmless_or_a_value_error(llama, tmp_path):
    path, generator = llama.write(tmp_path / "model.gguf"), np.random.default_rng(0)
    sound, refused = path.read_bytes(), 0
    for at in generator.integers(gguf.GGUFReader(path).data_offset, size=60):
        path.write_bytes(sound[:at] + bytes([generator.integers(256)]) + sound[at + 1 :])
        try:
            open_checkpoint(path)
        except ValueError:
            refused += 1
    assert refused > 10


def test_mistakes_in_naming_the_file_are_explained(llama, tmp_path):
    path = llama.write(tmp_path / "model.gguf")
    for model, options, cause in [
        (tmp_path, {}, "to run a GGUF model, name its file"),
        (tmp_path / "other.gguf", {}, "No such file"),
        (path, {"revision": "main"}, "revision does not apply"),
        (path, {"load_format": "dummy"}, "'dummy' does not apply"),
    ]:
        with pytest.raises(ValueError, match=cause):
            open_checkpoint(model, **options)
