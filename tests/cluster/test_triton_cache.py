import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from syncline.cluster.start import open_cluster
from syncline.config.cluster import ClusterConfig
from syncline.vllm.launch import _OWN_TRITON_CACHE

pytest.importorskip("triton")


def cache_in_use(_):
    from triton.runtime.cache import get_cache_manager

    return Path(get_cache_manager("00").cache_dir).parent


def caches(*groups):
    with open_cluster(ClusterConfig(), "cpu", 3) as cluster:
        return [path for seats in groups for path in cluster.start(str, seats).call(cache_in_use)]


def test_each_rank_of_a_host_has_a_triton_cache_of_its_own_that_the_next_run_finds(monkeypatch, tmp_path):
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    monkeypatch.setenv("TRITON_HOME", str(tmp_path))
    expected = [tmp_path / ".triton/cache" / socket.gethostname() / seat for seat in "012"]
    with open_cluster(ClusterConfig(), "cpu", 2) as other_job:
        assert other_job.start(str, range(1)).call(cache_in_use) == expected[:1]
        assert sorted(caches(range(2))) == expected[1:]
    assert caches(range(1)) == expected[:1] and "TRITON_CACHE_DIR" not in os.environ
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "own"))
    assert caches(range(1)) == [tmp_path / "own"]


def test_so_has_each_python_that_vllm_starts(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(_OWN_TRITON_CACHE)
    command = ["sh", "-c", 'echo "$TRITON_CACHE_DIR"']
    for _ in range(2):
        command = [sys.executable, "-c", f"import subprocess; subprocess.run({command})"]
    environment = {"PYTHONPATH": str(tmp_path), "HOME": str(tmp_path)}
    printed = subprocess.check_output(command, env=environment, text=True)
    assert printed == f"{tmp_path}/.triton/cache/{socket.gethostname()}/vllm-1\n"
