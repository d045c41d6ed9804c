import json
import shutil

import pytest
import torch

from octavo.bench.model import decode_step_bytes
from octavo.bench.profile import rank
from octavo.engine.config import EngineConfig
from octavo.engine.startup import load
from octavo.ops import lora
from tests.runner.test_executor import SMALL
from tests.support.commands import refusal_of, run_octavo
from tests.support.models import oracle, save_random_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("model"), "qwen2")


def test_all_cases_reach_the_table_the_json_and_the_plot(capsys, tmp_path, folder):
    shutil.copy(folder / "config.json", tmp_path)
    files = ["--json", tmp_path / "out.json", "--plot", tmp_path / "out.svg"]
    cases = ["--prefill", "20,70", "--decode", "1x8", "--decode", "3x40", "--repeats", 1, "--profile"]
    engine = ["--device", "cpu", "--load-format", "dummy", "--max-num-batched-tokens", 16]
    outcome = run_octavo(capsys, "bench", "model", tmp_path, *engine, *cases, *files)
    assert outcome.code == 0
    assert "not finite" not in outcome.err
    stored = json.loads((tmp_path / "out.json").read_text())
    assert (stored["version"], stored["settings"]["load_format"]) == (1, "dummy")
    # PyPI's CUDA builds leave the part after "+" out of their metadata.
    assert stored["software"]["torch"] in (torch.__version__, torch.__version__.split("+")[0])
    rows = {(row["suite"], row["case"]): row for row in stored["measurements"]}
    for key, tokens in {("prefill", "20 tokens"): 20, ("prefill", "70 tokens"): 70, ("decode", "3 x 40"): 3}.items():
        assert rows[key]["rate"] * rows[key]["seconds"] == pytest.approx(tokens)
        assert key[1] in outcome.out
        assert key[1] in (tmp_path / "out.svg").read_text()
    assert rows["decode", "1 x 8"]["baseline"] == "copy bandwidth"
    assert rows["start-up", "compilations after ready"]["rate"] == 0
    assert rows["profile of a decode step, 3 x 40", "total"]["rate"] == pytest.approx(100)


def test_an_adapter_is_measured_beside_the_plain_model(capsys, tmp_path, folder, monkeypatch):
    expand, slots = lora.expand, set()
    monkeypatch.setattr(lora, "expand", lambda *args, **kw: slots.update(args[2].tolist()) or expand(*args, **kw))
    flags = ["--device", "cpu", "--prefill", 20, "--decode", "1x8", "--repeats", 1, "--json", tmp_path / "out.json"]
    assert run_octavo(capsys, "bench", "model", folder, "--enable-lora", *flags).code == 0
    rows = {row["suite"]: row for row in json.loads((tmp_path / "out.json").read_text())["measurements"]}
    for suite in "prefill", "decode":
        adapted = rows[f"{suite}, with an adapter of rank 16"]
        assert adapted["ratio"] == pytest.approx(adapted["rate"] / rows[suite]["rate"])
    assert slots == {1}


def test_only_the_experts_that_a_step_touched_count_as_read(capsys, tmp_path):
    folder = save_random_model(tmp_path, "qwen3_moe")
    flags = [
        "--device",
        "cpu",
        "--dtype",
        "float32",
        "--decode",
        "1x8",
        "--repeats",
        1,
        "--json",
        tmp_path / "out.json",
    ]
    assert "experts that a decode step touched" in run_octavo(capsys, "bench", "model", folder, *flags).out
    rows = json.loads((tmp_path / "out.json").read_text())["measurements"]
    assert [row["rate"] for row in rows if row["unit"] == "per layer"] == [3]
    model = load(EngineConfig(model=str(folder), device="cpu", dtype="float32")).model
    four_experts = 4 * model.mixtures[0].experts.nbytes / 7
    assert decode_step_bytes(model, 1, 8, 7) - decode_step_bytes(model, 1, 8) == 2 * four_experts


@pytest.mark.parametrize(("method", "case"), [("mtp", "1x9"), ("ngram", "2x9")])
def test_a_simulated_acceptance_length_is_reached_and_labelled(capsys, tmp_path, method, case):
    # Beside fewer layers, three drafts would not pay.
    deep = {
        "num_hidden_layers": 8,
        "layer_types": SMALL["layer_types"] * 4,
        "hidden_size": 128,
        "intermediate_size": 64,
    }
    folder = save_random_model(tmp_path / "model", "qwen3_5_text", **SMALL | deep)
    flags = ["--device", "cpu", "--load-format", "dummy", "--speculative-config", json.dumps({"method": method})]
    cases = ["--decode", case, "--simulate-acceptance", 3.39, "--simulate-acceptance", 1, "--repeats", 1]
    outcome = run_octavo(capsys, "bench", "model", folder, *flags, *cases, "--json", tmp_path / "out.json")
    stored = json.loads((tmp_path / "out.json").read_text())["measurements"]
    rows = {(row["suite"], row["contender"]): row for row in stored}
    for length in 3.39, 1:
        label = f"simulated acceptance length {length}"
        assert outcome.out.count(label) == 2
        assert rows["speculation: a step", label]["rate"] == pytest.approx(length, abs=0.02)
        speculated, plain = rows["speculation", label], rows["speculation", "plain"]
        assert speculated["ratio"] == pytest.approx(plain["seconds"] / speculated["seconds"])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--load-format", "dummy"], "needs --speculative-config"),
        (["--speculative-config", '{"method": "ngram"}'], "--load-format dummy"),
        (["--load-format", "dummy", "--speculative-config", '{"method": "ngram"}'], "from 1 to 4, not 4.5"),
    ],
)
def test_a_simulation_needs_drafts_and_dummy_weights(capsys, folder, flags, cause):
    assert cause in refusal_of(capsys, "bench", "model", folder, *flags, "--simulate-acceptance", 4.5)


def test_a_turn_on_a_cached_history_is_compared_with_cold_prefills(capsys, tmp_path):
    folder = save_random_model(tmp_path / "model", "qwen3_5_text", **SMALL)
    flags = ["--device", "cpu", "--backend", "reference", "--multi-turn", "150+9", "--repeats", 2]
    assert run_octavo(capsys, "bench", "model", folder, *flags, "--json", tmp_path / "out.json").code == 0
    stored = json.loads((tmp_path / "out.json").read_text())["measurements"]
    on, turn, computed, off, cost = (row for row in stored if row["suite"].startswith("multi-turn"))
    assert (on["contender"], off["contender"], off["case"]) == ("caching on", "caching off", on["case"])
    assert computed["rate"] == 9 + 1
    assert turn["rate"] == pytest.approx(100 * turn["seconds"] / on["seconds"])
    assert cost["rate"] == pytest.approx(100 * (on["seconds"] / off["seconds"] - 1))


def test_peers_are_timed_beside_ours_and_judge_its_logits(capsys, tmp_path, folder):
    flags = ["--device", "cpu", "--prefill", 20, "--decode", "2x8", "--repeats", 1, "--peers"]
    assert run_octavo(capsys, "bench", "model", folder, *flags, "--json", tmp_path / "out.json").code == 0
    stored = json.loads((tmp_path / "out.json").read_text())["measurements"]
    rows = {(row["suite"], row["contender"]): row for row in stored}
    for suite in ("prefill", "decode"):
        fastest = max(rows[suite, f"transformers {dtype}"]["rate"] for dtype in ("float32", "bfloat16"))
        assert rows[suite, "octavo"]["ratio"] == pytest.approx(rows[suite, "octavo"]["rate"] / fastest)
    assert abs(rows["accuracy", "octavo"]["rate"]) < 1e-6 < rows["accuracy", "transformers bfloat16"]["rate"]


@pytest.mark.parametrize("tied", [False, True])
def test_a_step_counts_weights_keys_and_state_but_no_embedding_table(tmp_path, tied):
    save_random_model(tmp_path, "qwen3_5_text", tie_word_embeddings=tied, hidden_size=128, intermediate_size=128)
    model = load(EngineConfig(str(tmp_path), device="cpu", dtype="float32", backend="reference")).model
    theirs = oracle(tmp_path).model
    weights = 4 * (theirs.num_parameters() - (0 if tied else theirs.get_input_embeddings().weight.numel()))
    assert decode_step_bytes(model, 0, 0) == pytest.approx(weights, rel=0.01)
    keys_and_values = 2 * 2 * 64 * 4
    assert decode_step_bytes(model, 3, 100) - decode_step_bytes(model, 3, 0) == 3 * 100 * keys_and_values
    state = 2 * 4 * (4 * 128 * 128 + 4 * 1024)
    assert decode_step_bytes(model, 3, 0) - decode_step_bytes(model, 0, 0) == 3 * 2 * state


def test_overlapping_kernels_are_charged_once():
    spans = [("product", 0, 10), ("norm", 2, 10), ("product", 16, 4), ("nested", 17, 1)]
    events = [{"name": name, "ts": start, "dur": duration} for name, start, duration in spans]
    rows = [(row.case, row.seconds, row.rate) for row in rank("profile", events, passes=2)]
    expected = [("1 x product", 7e-6, 70), ("0.5 x norm", 1e-6, 10), ("idle between kernels", 2e-6, 20)]
    assert rows == [*expected, ("total", 1e-5, 100)]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--prefill", "0"], "--prefill"),
        (["--decode", "4096"], "--decode"),
        (["--multi-turn", "4096x200"], "--multi-turn"),
        (["--multi-turn", "4096+200", "--no-enable-prefix-caching"], "must not be turned off"),
        (["--repeats", "0"], "--repeats"),
        (["--json", "absent/out.json"], "cannot write"),
        (["--plot", "out.txt"], "must end in"),
    ],
)
def test_mistakes_are_found_before_the_model_is_looked_for(capsys, monkeypatch, tmp_path, flags, cause):
    monkeypatch.chdir(tmp_path)
    assert cause in refusal_of(capsys, "bench", "model", tmp_path / "absent", *flags)
    assert list(tmp_path.iterdir()) == []


def test_a_case_that_cannot_fit_is_refused_before_any_is_timed(capsys, tmp_path, folder):
    earlier = tmp_path / "out.json"
    earlier.write_text("kept")
    flags = ["--device", "cpu", "--max-num-seqs", 2, "--prefill", 8, "--decode", "3x8", "--json", earlier]
    outcome = run_octavo(capsys, "bench", "model", folder, *flags)
    assert (outcome.code, outcome.out, earlier.read_text()) == (2, "", "kept")
    assert "needs 3 requests at once" in outcome.err
