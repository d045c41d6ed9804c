import json
import logging

import pytest
import torch

from octavo.ops import hardware, tiles
from octavo.ops.backends import Backend
from octavo.ops.tiles import card_file
from octavo.ops.tiles.rules import Rule

CARD = hardware.Hardware("sm_90", 132, True, True, "NVIDIA Test 80GB")
CPU = torch.device("cpu")
SHIPPED = tiles.architecture_table("sm_90")
TRAITS = {"n": 96, "k": (64, 64)}
TILE = {**tiles.look_up(SHIPPED, "gemm.hopper", 20, **TRAITS), "stages": 11}
RULE = {"when": {"n": 96, "k": 64}, "min_tokens": 19, "max_tokens": 23, "tile": TILE}
FP8 = {"kv": "float8_e4m3fn", "q": "float8_e4m3fn"}
ATTENTION = dict(tiles.look_up(SHIPPED, "attention.hopper", 100, **FP8))


def document(rule=RULE, kernel="gemm.hopper", **changes):
    stored = {"version": 1, "card": CARD.name, "architecture": "sm_90", "kernels": {kernel: [rule]}}
    return json.dumps(stored | changes)


def with_tile(**changes):
    return document(RULE | {"tile": {name: value for name, value in (TILE | changes).items() if value is not None}})


def tile_at(tokens, backend=None, **traits):
    return (backend or Backend()).tile("gemm.hopper", CPU, tokens, **TRAITS | traits)


@pytest.fixture
def user_file(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "describe", lambda device: CARD)
    monkeypatch.setattr(tiles, "CARDS", tmp_path)
    monkeypatch.delenv(card_file.VARIABLE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "octavo/tiles").mkdir(parents=True)
    yield tmp_path / "octavo/tiles/nvidia-test-80gb.json"
    tiles.tuned_table.cache_clear()
    tiles.shipped_table.cache_clear()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_users_rule_serves_its_range_and_shape_alone(user_file, caplog, encoding):
    user_file.write_text(document() + "\r\n", encoding=encoding)
    with caplog.at_level(logging.INFO, "octavo"):
        assert [tile_at(tokens) == TILE for tokens in (18, 19, 23, 24)] == [False, True, True, False]
    assert caplog.text.count(str(user_file)) == 1
    assert TILE not in (tile_at(20, n=112), tile_at(20, k=(32, 32)), tile_at(20, Backend(tuned=False)))
    assert set(tiles.token_limits(Backend().table(CPU))) - set(tiles.token_limits(SHIPPED)) == {18, 23}


def test_a_cards_table_lies_between_the_users_and_the_architectures(user_file):
    cards_tile = TILE | {"stages": 12}
    card_file.write(tiles.CARDS / user_file.name, CARD, {"gemm.hopper": [Rule(cards_tile, RULE["when"], 0, 30)]})
    user_file.write_text(document())
    assert [tile_at(n) for n in (20, 30, 31)] == [TILE, cards_tile, tiles.look_up(SHIPPED, "gemm.hopper", 31, **TRAITS)]


def test_the_variable_names_another_file_or_none(user_file, monkeypatch, tmp_path):
    user_file.write_text("corrupt")
    monkeypatch.setenv(card_file.VARIABLE, str(tmp_path / "mine.json"))
    with pytest.raises(ValueError, match=r"mine\.json.*No such file"):
        tile_at(20)
    (tmp_path / "mine.json").write_text(document())
    assert tile_at(20) == TILE
    tiles.tuned_table.cache_clear()
    monkeypatch.setenv(card_file.VARIABLE, "")
    assert tile_at(20) != TILE


BAD = {
    "not valid JSON": document()[:-9],
    "not a JSON object": "[]",
    "recursion": "[" * 100_000,
    "larger than": " " * card_file.MAX_BYTES + document(),
    "version is 2": document(version=2),
    "card is 'NVIDIA H200'": document(card="NVIDIA H200"),
    "architecture is 'sm_80'": document(architecture="sm_80"),
    "list of rules": document(kernels={"gemm.hopper": {}}),
    "no kernel 'gemm.ampere'": document(kernel="gemm.ampere"),
    "tile is missing": document({}),
    "'max_token' is no field": document(RULE | {"max_token": 3}),
    "when must be": document(RULE | {"when": {"n": [96]}}),
    "max_tokens must be": document(RULE | {"max_tokens": 18}),
    "lacks stages": with_tile(stages=None),
    "stages cannot be 0": with_tile(stages=0),
    "stages cannot be True": with_tile(stages=True),
    "k cannot be 100": with_tile(k=100),
    "kernel cannot be": with_tile(kernel=["streaming"]),
    "'stage' is no field": with_tile(stage=3),
    "fold cannot be 65536": document({"when": FP8, "tile": ATTENTION | {"fold": 65536}}, "attention.hopper"),
    "lacks fold": document(
        {"when": FP8, "tile": {name: ATTENTION[name] for name in ATTENTION.keys() - {"fold"}}}, "attention.hopper"
    ),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_table_is_refused_with_its_name_and_the_remedy(user_file, cause):
    user_file.write_text(BAD[cause])
    with pytest.raises(ValueError, match=cause) as refused:
        Backend().require(CPU)
    assert str(user_file) in str(refused.value)
    assert "Delete the file" in str(refused.value)
    Backend(tuned=False).require(CPU)


def test_a_failed_write_leaves_the_old_table(user_file, monkeypatch):
    def fill_the_disk(path, text, encoding):
        path.write_bytes(text[:20].encode())
        raise OSError(28, "No space left on device")

    user_file.write_text(document())
    monkeypatch.setattr(type(user_file), "write_text", fill_the_disk)
    with pytest.raises(ValueError, match="No space"):
        card_file.write(user_file, CARD, {})
    assert list(user_file.parent.iterdir()) == [user_file]
    assert tile_at(20) == TILE


def test_every_shipped_tile_passes_the_checks_of_a_users(tmp_path):
    tunable = {kernel: rules for kernel, rules in SHIPPED.rules.items() if kernel.startswith(("gemm", "att", "gdn"))}
    card_file.write(tmp_path / "all.json", CARD, tunable)
    assert card_file.read(tmp_path / "all.json", CARD, SHIPPED) == tunable
    for path in tiles.CARDS.glob("*.json"):
        stored = json.loads(path.read_text())
        card = hardware.Hardware(stored["architecture"], 1, True, name=stored["card"])
        assert path.name == card_file.file_name(card)
        assert tiles.shipped_table(card).rules != tiles.architecture_table(card.architecture).rules
