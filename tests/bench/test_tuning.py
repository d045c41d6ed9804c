import itertools
import json
import logging
import random
from functools import partial

import pytest
import torch

from octavo import LLM, SamplingParams
from octavo.bench.tuning import candidates, tuner
from octavo.bench.tuning.candidates import Lookup
from octavo.bench.tuning.race import race, timer
from octavo.bench.tuning.ranges import merged, vacated
from octavo.bench.tuning.trials import Case, Limits, Trial, trials
from octavo.ops import hardware, tiles
from octavo.ops.backends import Backend
from octavo.ops.tiles import card_file
from octavo.ops.tiles.rules import Rule
from tests.support.commands import refusal_of, run_octavo
from tests.support.models import save_random_model
from tests.support.stepping import load

pytest.importorskip("triton")
HOPPER = tiles.architecture_table("sm_90")


def steady(*seconds):
    return [partial(float, case) for case in seconds]


def test_a_race_needs_a_gain_beyond_noise_in_a_rematch_and_no_loss():
    assert race([steady(1), steady(0.95), steady(0.9)]) == (2, [1], [0.9])
    assert race([steady(1), steady(0.99)])[0] == 0
    assert race([steady(1, 1), steady(0.5, 1.1), steady(0.9, 1)])[0] == 2
    lucky = itertools.chain([0.5] * 3, itertools.repeat(1.0))
    assert race([steady(1), [lucky.__next__]])[0] == 0


def test_a_timer_runs_its_calls(device):
    count = torch.zeros((), device=device)
    count += 1
    with torch.inference_mode():
        assert timer([partial(count.add_, 1)], device)() > 0
    assert count > 1


def test_equal_tiles_rarely_win_under_noise():
    noisy = [partial(random.Random(0).gauss, 1, 0.02)]
    assert sum(race([noisy] * 8)[0] != 0 for _ in range(200)) <= 4


def test_stored_rules_give_the_latest_tile_of_every_count_in_the_fewest_ranges():
    draw, rules, counts = random.Random(0), [], range(1, 14)
    latest = {n: dict.fromkeys(counts) for n in (1, 2)}
    for _ in range(500):
        n, first, tile = draw.choice((1, 2)), draw.choice((0, *counts[1:-1])), draw.choice((None, {"m": 8}, {"m": 16}))
        rule = Rule(tile, {"n": n}, first, draw.choice((None, *range(max(first, 1), 13))))
        rules = merged(vacated(rules, rule), rule) if tile else vacated(rules, rule)
        latest[n] |= {count: tile for count in counts if rule.fits(count, rule.when)}
        for count, expected in latest[n].items():
            assert [own.tile for own in rules if own.fits(count, {"n": n})] == ([expected] if expected else [])
        assert len(rules) == sum(bool(tile) for own in latest.values() for tile, _ in itertools.groupby(own.values()))


def test_candidates_change_real_fields_and_pass_as_a_users_tiles(tmp_path):
    card, rules = hardware.Hardware("sm_90", 132, True), {}
    problems = [{"dtype": "float8_e4m3fn", "blocked": blocked, "kv": "float8_e4m3fn"} for blocked in (False, True)]
    for kernel, entries in candidates.entries().items():
        fields = {name for rule in HOPPER.rules[kernel] for name in rule.tile}
        assert {name for entry in entries for name in entry["tile"]} <= fields - {"fold", "chunk"}
        for tokens, traits in itertools.product((1, 16, 32, 64, 128, 512, 8192), [*problems, {"kv": "bfloat16"}]):
            found = candidates.candidates(Lookup(kernel, tokens, traits), HOPPER)
            assert len(found) > 1
            rules.setdefault(kernel, []).extend(Rule(tile, traits, tokens, tokens) for tile in found)
    card_file.write(tmp_path / "all.json", card, rules)
    assert card_file.read(tmp_path / "all.json", card, HOPPER) == rules


def test_candidates_that_are_wrong_idle_or_broken_are_never_timed(monkeypatch, caplog):
    out, device = torch.empty(2000, 8), torch.device("cpu")

    def run(backend):
        stages = backend.tile("gdn.hopper", device, 1)["stages"]
        if stages == 6:
            raise RuntimeError("out of shared memory")
        if stages != 7:
            out.fill_(1)
        if stages == 8:
            out[-1] = 1.1
        return [out]

    monkeypatch.setattr(candidates, "entries", lambda: {"gdn.hopper": [{"tile": {"stages": [5, 6, 7, 8]}}]})
    monkeypatch.setattr(
        tuner, "timer", lambda calls, _: lambda: 1 / calls[0].args[0].tile("gdn.hopper", device, 1)["stages"]
    )
    tuning = tuner.Tuner("triton", HOPPER, device)
    with caplog.at_level(logging.INFO, "octavo"):
        [outcome] = tuning.run(Trial("toy", ("gdn.",), 0, 4, [lambda: Case([run])], 0.01))
    assert (outcome.rule.tile["stages"], outcome.tried, outcome.dropped) == (5, 4, 3)
    assert all(cause in caplog.text for cause in ("out of shared memory", "errs by nan", "errs by 10.00%"))
    assert [tiles.look_up(tuning.table, "gdn.hopper", n)["stages"] == 5 for n in (4, 5)] == [True, False]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes = {"hidden_size": 128, "intermediate_size": 128, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
    folder = save_random_model(tmp_path_factory.mktemp("model"), "qwen3_5_text", **heads, **sizes)
    (folder / "model.safetensors").unlink()
    return folder


def test_of_a_layer_with_experts_only_the_dense_products_are_on_trial(tmp_path):
    model = load(save_random_model(tmp_path, "glm4_moe"), load_format="dummy", quantization="int8")
    found = trials(model.layers[1:], Limits(8, 1, 128), model.backend.table(model.device), model.device)
    shapes = {trial.name.removeprefix("int8 product, ") for trial in found if "product" in trial.name}
    assert shapes == {"640 x 160", "144 x 384", "160 x 160", "144 x 96"}  # attention's, and the shared experts'


@pytest.mark.parametrize(
    "quantization, splits, packing_splits",
    [
        ("fp8", {192, 384, 576}, {192, 384, 576}),
        ("mxfp4", {1, 384, 576}, {1, 384, 576}),  # beyond 512 tokens it runs on FP8's kernel
        (None, None, {1}),
    ],
)
def test_ranges_are_split_where_the_tiles_of_the_formats_own_kernels_change(
    folder, quantization, splits, packing_splits
):
    model, ends = load(folder, load_format="dummy", quantization=quantization), {}
    for trial in trials(model.layers, Limits(8192, 1, 128), HOPPER, model.device):
        ends.setdefault(trial.name, set()).add(trial.max_tokens)
    always = {8, 16, 32, 64, 128, 256, 512, 1024, 2048, None}
    assert ends.get(f"{quantization} product, 256 x 128") == (splits and always | splits)
    assert ends["GDN projections"] == always | packing_splits


def test_the_command_stores_winners_that_later_runs_use(capsys, monkeypatch, tmp_path, folder, device):
    """The kernels and their checks are real. The last candidate always wins, since a test must not depend on time."""
    changes = {"gemm.portable": {"n": [128]}, "attention.portable": {"programs": [3]}, "gdn.step": {"columns": [64]}}
    entries = {kernel: [{"tile": tile}] for kernel, tile in changes.items()}
    monkeypatch.setattr(candidates, "entries", lambda: entries | {"gdn.packing": [{"tile": {"packed": [False]}}]})
    monkeypatch.setattr(tuner, "race", lambda timers: (len(timers) - 1, [2.0], [1.0]))
    ranges = [(0, 8), (9, 9)]
    if device.type == "cpu":  # the interpreter is slow, and has nothing to compile
        ranges = [(0, 2)]
        monkeypatch.setattr(tuner.Tuner, "compile", lambda *_: None)
    card, path = hardware.describe(device), tmp_path / "table.json"
    shipped = tiles.architecture_table(card.architecture)
    other_model = Rule({"packed": False}, {"n": 7}, 0, 5)
    stale = Rule({"packed": True}, {"n": 416, "k": 128, "scheme": "fp8"}, 0, 64)
    card_file.write(path, card, {"gdn.packing": [other_model, stale]})

    formats = ["--backend", "triton", "--quantization", "fp8", "--kv-cache-dtype", "fp8"]
    sizes = ["--max-num-batched-tokens", ranges[-1][1], "--max-num-seqs", 1, "--max-model-len", 128]
    code, out, err = run_octavo(capsys, "tune", folder, *formats, *sizes, "--output", path)
    assert code == 0
    assert "0 were dropped" in err
    assert "not tuned" not in err
    assert f"fp8 product, 256 x 128, 1 to {ranges[0][1]} tokens" in out
    stored = card_file.read(path, card, shipped)
    assert stored.keys() == {*changes, "gdn.packing"}
    assert stored["gdn.packing"] == [
        other_model,
        Rule(stale.tile, stale.when, ranges[-1][1] + 1, 64),
        Rule({"packed": False}, stale.when, 0, ranges[-1][1]),
    ]

    used, look_up = {}, Backend.tile

    def note(backend, kernel, *problem, **traits):
        tile = look_up(backend, kernel, *problem, **traits)
        used.setdefault(kernel, []).append(tile)
        return tile

    monkeypatch.setenv(card_file.VARIABLE, str(path))
    monkeypatch.setattr(Backend, "tile", note)
    tiles.tuned_table.cache_clear()
    options = dict(backend="triton", quantization="fp8", kv_cache_dtype="fp8", dtype="bfloat16", load_format="dummy")
    try:
        llm = LLM(folder, **options, max_model_len=4, max_num_seqs=1)
        llm.generate({"prompt_token_ids": [1]}, SamplingParams(max_tokens=2))
        llm.close()
    finally:
        tiles.tuned_table.cache_clear()
    for kernel, rules in stored.items():
        assert used[kernel]
        assert all(tile in [rule.tile for rule in rules] for tile in used[kernel])


def test_under_tensor_parallelism_a_ranks_share_is_on_trial(capsys, monkeypatch, tmp_path, folder):
    names = set()

    def rehearse(self, trial):
        names.add(trial.name)
        for case in trial.cases:
            case().runs[0](Backend("reference"))
        return []

    monkeypatch.setattr(tuner.Tuner, "compile", lambda *_: None)
    monkeypatch.setattr(tuner.Tuner, "run", rehearse)
    flags = ["--backend", "triton", "--quantization", "int8", "--hf-overrides", '{"intermediate_size": 768}']
    sizes = ["--max-num-batched-tokens", 2, "--max-model-len", 128]
    tune = ["tune", folder, *flags, *sizes, "--output", tmp_path / "table.json", "--tensor-parallel-size"]
    assert run_octavo(capsys, *tune, 2)[0] == 0
    assert {"int8 product, 768 x 128", "int8 product, 128 x 384", "attention", "GDN decode"} <= names
    assert not {"int8 product, 1536 x 128", "int8 product, 128 x 768"} & names
    assert "does not divide the 2 query heads" in refusal_of(capsys, *tune, 3)


def test_mistakes_are_refused_before_any_measurement(capsys, tmp_path, folder):
    tune, path = ["tune", folder, "--backend", "triton"], tmp_path / "notes.json"
    assert "only GPU kernels" in refusal_of(capsys, "tune", folder, "--device", "cpu")
    assert "--output" in refusal_of(capsys, *tune)
    path.write_text(json.dumps({"mine": 1}))
    assert str(path) in refusal_of(capsys, *tune, "--output", path)
    assert json.loads(path.read_text()) == {"mine": 1}
    assert "cannot write" in refusal_of(capsys, *tune, "--quantization", "fp8", "--output", path / "table.json")
