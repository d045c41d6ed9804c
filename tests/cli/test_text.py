import dataclasses
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from octavo.engine.config import EngineConfig
from tests.support.commands import refusal_of, run_octavo
from tests.support.models import oracle, save_random_model
from tests.support.processes import child_environment

EXACT = ["--device", "cpu", "--dtype", "float32", "--temperature", 0, "--ignore-eos", "--max-tokens", 10]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("model"), "llama", tokenizer=True)


@pytest.fixture(scope="module")
def expected(folder):
    """What transformers continues a text or a conversation with."""
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def continuation(prompt):
        if not isinstance(prompt, str):
            messages = [{"role": role, "content": content} for role, content in prompt]
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return tokenizer.decode(oracle(folder).greedy(tokenizer.encode(prompt), 10), skip_special_tokens=True)

    return continuation


def test_generate_prints_the_completion_alone(capsys, folder, expected):
    prompt = "[bold]Hi[/] :smile:"
    assert run_octavo(capsys, "generate", folder, prompt, *EXACT)[:2] == (0, expected(prompt) + "\n")
    outcome = run_octavo(capsys, "generate", folder, prompt, "--chat", "--system", "Be brief.", *EXACT)
    assert outcome.out == expected([("system", "Be brief."), ("user", prompt)]) + "\n"


@pytest.mark.parametrize("saved", [b"Z\xc3\xbcrich\n\nis\n", b"\xef\xbb\xbfZ\xc3\xbcrich\r\n\r\nis\r\n"])
def test_stdin_may_come_from_windows(capsys, folder, expected, saved):
    assert run_octavo(capsys, "generate", folder, "-", *EXACT, stdin=saved).out == expected("Zürich\n\nis\n") + "\n"


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_stdin_in_another_encoding_is_refused(capsys, folder, encoding):
    assert "stdin is not UTF-8" in refusal_of(capsys, "generate", folder, "-", stdin="Zürich".encode(encoding))


def test_chat_keeps_and_clears_its_history(capsys, folder, expected):
    first = expected([("user", "Hi")])
    second = expected([("user", "Hi"), ("assistant", first), ("user", "And?")])
    outcome = run_octavo(capsys, "chat", folder, *EXACT, stdin=b"Hi\r\n\nAnd?\n/clear\nHi\n/exit\nunread\n")
    assert outcome[:2] == (0, f"{first}\n{second}\n{first}\n")


def test_chat_needs_a_template(capsys, tmp_path, folder):
    copy = shutil.copytree(folder, tmp_path / "model")
    (copy / "chat_template.jinja").unlink()
    assert "no chat template" in refusal_of(capsys, "chat", copy, "--device", "cpu")


def test_the_log_reaches_stderr(capsys, folder):
    flags = ["--device", "cpu", "--kv-cache-dtype", "fp8", "--max-model-len", 8, "--ignore-eos"]
    outcome = run_octavo(capsys, "generate", folder, "Hi", *flags)
    assert outcome.code == 0
    assert "cache scales are bounded from the weights" in outcome.err
    assert "the context of 8 tokens is full" in outcome.err


@pytest.mark.parametrize("command", [["generate"], ["chat"], ["bench", "model"]])
def test_every_argument_of_llm_is_a_flag(capsys, command):
    outcome = run_octavo(capsys, *command, "--help")
    flags = {f"--{field.name.replace('_', '-')}" for field in dataclasses.fields(EngineConfig)[1:]}
    assert outcome.code == 0
    assert flags <= set(re.findall("--[a-z-]+", outcome.out))


@pytest.mark.parametrize("command", [[], ["serve!"], ["bench"]])
def test_usage_errors_are_one_line(capsys, command):
    assert "--help" in refusal_of(capsys, *command)


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
@pytest.mark.parametrize(("ending", "code"), [("closed pipe", 1), ("interrupt", 130)])
def test_an_early_end_is_quiet(folder, ending, code):
    command = [sys.executable, "-m", "octavo", "generate", folder, "Hi", *map(str, EXACT[:-1]), "8000"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=child_environment(),
        # A shell starts background jobs with SIGINT ignored, and their children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stdout.read(1)
        if ending == "interrupt":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        assert process.wait(60) == code
        assert not re.search(b"Traceback|Exception|[Ee]rror", process.stderr.read())
