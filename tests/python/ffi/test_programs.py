"""What the commands that pip installs tell the C programs about this machine."""

import os
import sys
from pathlib import Path

import pytest

from czero import _programs


@pytest.fixture
def start(monkeypatch):
    """Returns the environment that zero_ckpt would start in."""
    monkeypatch.setattr(os, "execv", lambda *_: None)
    monkeypatch.setattr(_programs._load, "find_fault", lambda _: None)
    monkeypatch.setattr(_programs._load, "program_path", Path)
    monkeypatch.setattr(_programs, "restore_signals", lambda: None)

    def start(**variables):
        monkeypatch.setattr(os, "environ", variables)
        _programs.zero_ckpt()
        return variables

    return start


def test_nvidias_packages_are_offered_in_both_layouts(start, tmp_path, monkeypatch):
    names = ("user/nvidia/cublas/lib", "system/nvidia/cu13/lib", "system/nvidia/nccl/lib")
    folders = [str(tmp_path / name) for name in names]
    for folder in folders:
        Path(folder).mkdir(parents=True)
    monkeypatch.setattr(sys, "path", [str(tmp_path / name) for name in ("user", "no", "system")])
    assert start()["CZ_CUDA_LIBRARY_PATH"].split(":") == folders
    chosen = start(CZ_CUDA_LIBRARY_PATH="/mine")
    assert chosen["CZ_CUDA_LIBRARY_PATH"].split(":") == ["/mine", *folders]


def test_another_distributions_certificates_are_offered(start, tmp_path, monkeypatch):
    own, absent, other = (tmp_path / name for name in ("own", "absent", "other"))
    monkeypatch.setattr(_programs, "_OWN_CERTIFICATES", str(own))
    monkeypatch.setattr(_programs, "_OTHER_CERTIFICATES", (str(absent), str(other)))
    other.touch()
    assert start()["SSL_CERT_FILE"] == str(other)
    assert start(SSL_CERT_FILE="mine")["SSL_CERT_FILE"] == "mine"
    own.touch()
    assert "SSL_CERT_FILE" not in start()
