"""hbmtop installs into an empty environment outside the checkout, from ready-made wheels only, and runs there."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from hbmtop import __version__

ROOT = Path(__file__).parents[1]


def call(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    if "PIP_INDEX_URL" in env:  # uv does not read pip's settings
        env.setdefault("UV_DEFAULT_INDEX", env["PIP_INDEX_URL"])
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository, so that changes not yet committed are tested too."""
    folder = tmp_path_factory.mktemp("repository") / "hbmtop"
    shutil.copytree(ROOT, folder, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "tests", "docs"))
    call("git", "init", "-q", cwd=folder)
    call("git", "add", ".", cwd=folder)
    call("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "All", cwd=folder)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_install_runs_the_mock(repository, tmp_path, source):
    uv, what = find_uv_bin(), f"hbmtop @ git+{repository.as_uri()}"
    if source == "wheel":  # by way of the sdist
        call(uv, "build", "--python", sys.executable, "--out-dir", tmp_path, repository, cwd=tmp_path)
        (what,) = tmp_path.glob("*.whl")
    call(uv, "venv", "--python", sys.executable, "env", cwd=tmp_path)
    ready_made = ("--only-binary", ":all:", "--no-binary", "hbmtop") if source == "git" else ("--only-binary", ":all:")
    call(uv, "pip", "install", "--python", "env", "-c", ROOT / "constraints.txt", *ready_made, what, cwd=tmp_path)

    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    assert not {path.name for path in packages.iterdir()} & {"torch", "vllm", "collectors", "predictor", "tui"}
    hbmtop = tmp_path / "env/bin/hbmtop"
    assert call(hbmtop, "--version", cwd=tmp_path) == f"hbmtop {__version__}\n"
    assert "SIMULATED" in call(hbmtop, "--mock", "--once", cwd=tmp_path)
    assert json.loads(call(hbmtop, "predict", "--json", cwd=tmp_path))["fits"]
    assert "restore-clocks" in call(hbmtop, "--help", cwd=tmp_path)  # imports every command
