"""`czero run`, with commands that do not import PyTorch."""

import os
import signal
import subprocess
import sys

import pytest

DESCRIBE = """
import importlib.metadata, importlib.util, shutil, deepspeed.launcher.runner
print(importlib.util.find_spec("deepspeed").origin)
print(importlib.metadata.version("deepspeed"), deepspeed.__version__)
print(shutil.which("deepspeed"))
"""


def run(*command, **variables):
    command = [sys.executable, "-m", "czero", "run", *map(str, command)]
    environment = {**os.environ, **variables}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def path_with(folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def test_grandchildren_get_czero_though_deepspeed_is_installed(tmp_path):
    (tmp_path / "deepspeed").mkdir()
    (tmp_path / "deepspeed/__init__.py").write_text("raise SystemExit('the other one')")
    (tmp_path / "deepspeed-0.1.dist-info").mkdir()
    (tmp_path / "deepspeed-0.1.dist-info/METADATA").write_text("Name: deepspeed\nVersion: 0.1\n")
    (tmp_path / "sitecustomize.py").write_text("print('customized')")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/deepspeed").touch(0o755)
    programs = os.pathsep.join([str(tmp_path / "bin"), os.environ["PATH"]])
    shell = ["sh", "-c", '"$0" -c "$1"; exit $?', sys.executable, DESCRIBE]

    result = run(*shell, PYTHONPATH=path_with(tmp_path), PATH=programs, PYTHONUNBUFFERED="1")
    assert result.returncode == 0, result.stderr
    *starts, origin, versions, launcher = result.stdout.splitlines()
    assert starts == ["customized"] * 2  # In czero's Python, and in the command's.
    assert origin.endswith("czero/_run/path/deepspeed/__init__.py")
    assert versions == "0.20.4 0.20.4"
    assert launcher.endswith("czero/_run/bin/deepspeed")


def test_czero_leaves_another_deepspeed_alone(tmp_path):
    (tmp_path / "deepspeed").mkdir()
    (tmp_path / "deepspeed/__init__.py").touch()
    command = [sys.executable, "-c", "import czero, deepspeed.launcher"]
    environment = {**os.environ, "PYTHONPATH": path_with(tmp_path)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert "No module named 'deepspeed.launcher'" in result.stderr


@pytest.mark.parametrize(
    ("script", "status"),
    [("exit 7", 7), ("kill -TERM $$", -signal.SIGTERM), ("kill -PIPE $$", -signal.SIGPIPE)],
)
def test_the_status_is_the_commands(script, status):
    assert run("--", "sh", "-c", script).returncode == status


def test_what_cannot_run():
    assert run().returncode == 2
    result = run("absent.py")
    assert result.returncode == 127
    assert "try: czero run python absent.py" in result.stderr
