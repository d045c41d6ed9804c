"""Installs the package outside the checkout, beside this environment's dependencies, and runs its command."""

import os
import shutil
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from tests.support.models import oracle, save_random_model
from tests.support.processes import ROOT, child_environment

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, **options)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def wheel(source):
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", source.parent, source)
    return next(source.parent.glob("octavo-*.whl"))


def git_url(source):
    if not shutil.which("git"):
        pytest.skip("needs git")
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], ["commit", "--message", "Test"]):
        run(*git, *step)
    return f"git+{source.as_uri()}"


@pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="offline, and pip fetches the build backend")
@pytest.mark.parametrize("requirement", [wheel, git_url])
def test_an_installed_copy_generates(tmp_path, requirement):
    source, target = tmp_path / "source", tmp_path / "target"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    run(*PIP, "install", "--no-deps", "--target", target, requirement(source))

    def files(root):
        return {path.relative_to(root) for path in root.glob("octavo/**/*.*") if path.suffix != ".pyc"}

    assert files(target) == files(source / "src")
    outside = {"cwd": tmp_path, "env": child_environment(target) | {"PYTHONUTF8": "1"}}
    assert run(sys.executable, "-c", "import octavo; print(octavo.__file__)", **outside).startswith(str(target))

    model = save_random_model(tmp_path / "model", "qwen3_5", tokenizer=True)
    tokenizer = AutoTokenizer.from_pretrained(model)
    expected = tokenizer.decode(oracle(model).greedy(tokenizer.encode("Hi"), 6), skip_special_tokens=True)
    flags = ["--device", "cpu", "--dtype", "float32", "--temperature", 0, "--max-tokens", 6, "--ignore-eos"]
    assert run(target / "bin" / "octavo", "generate", model, "Hi", *flags, **outside) == expected + "\n"
