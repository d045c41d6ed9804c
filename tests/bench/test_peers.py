import logging

import pytest
import torch

from octavo.bench import peers
from octavo.engine.config import EngineConfig
from octavo.engine.startup import load
from tests.support.models import save_random_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    layers = ["linear_attention", "full_attention", "linear_attention"]
    return save_random_model(tmp_path_factory.mktemp("model"), "qwen3_5_text", num_hidden_layers=3, layer_types=layers)


def build(folder, **options):
    config = EngineConfig(str(folder), device="cpu", backend="reference", **options)
    peers.require_comparable(config)
    return peers.Peers(load(config))


@pytest.fixture(autouse=True)
def short_text(monkeypatch):
    monkeypatch.setattr(peers, "PROMPT_TOKENS", 8)
    monkeypatch.setattr(peers, "DECODED_TOKENS", 2)


def test_overrides_reach_both_sides(folder):
    others = build(folder, dtype="float32", hf_overrides={"rms_norm_eps": 0.5})
    assert abs(others.accuracy()[0].rate) < 1e-6
    assert all(model.config.rms_norm_eps == 0.5 for model in others.models.values())


@pytest.mark.filterwarnings("error::FutureWarning")
def test_a_peer_decodes_on_its_cache_under_the_name_that_transformers_wants(folder):
    model = peers.build_peer(peers.open_checkpoint(folder), torch.float32, torch.device("cpu"))
    token_ids = torch.arange(1, 25).view(4, 6)
    generation = peers._Generation(model, token_ids)
    for _ in range(4):
        expected = model(token_ids, use_cache=False).logits[:, -1:].argmax(-1)
        assert generation.advance(1) == expected.tolist()
        token_ids = torch.cat([token_ids, expected], 1)


def test_dummy_weights_are_timed_but_not_judged_and_a_peer_without_room_is_left_out(folder, caplog):
    def exhaust(*_):
        raise torch.OutOfMemoryError

    others = build(folder, load_format="dummy", hf_overrides={"num_hidden_layers": 2})
    assert others.accuracy() == []
    assert [len(model.model.layers) for model in others.models.values()] == [2, 2]
    others.models["transformers bfloat16"].register_forward_pre_hook(exhaust)
    with caplog.at_level(logging.WARNING, "octavo"):
        [(name, work)] = others.decode(3, 4, 1).items()
    assert (name, len(work())) == ("transformers float32", 3)
    assert "bfloat16 is left out of the decode of 3 x 4" in caplog.text


def test_a_peer_whose_weights_do_not_fit_is_refused(folder):
    checkpoint = peers.open_checkpoint(folder)
    peers._require_room(checkpoint, peers.WORKING_BYTES + (1 << 30))
    with pytest.raises(ValueError, match="compare fewer layers"):
        peers._require_room(checkpoint, peers.WORKING_BYTES)
