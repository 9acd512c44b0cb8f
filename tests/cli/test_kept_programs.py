"""Compiled updates that one command keeps for the next."""

import os

import numpy as np
from commands import QUICK, Python

from tfa_ext.cli import kept_programs


def test_a_kept_update_trains_alike_and_a_damaged_one_is_thrown_away(tmp_path):
    cache = tmp_path / "a cache"

    def train(name, status=0):
        flags = (
            "--env=CartPole-v1",
            "--num_environment_steps=128",
            f"--root_dir={tmp_path / name}",
        )
        env = {kept_programs.VARIABLE: str(cache)}
        command = Python(tmp_path, "-m", "tfa_ext", "rnd", *QUICK, *flags, env=env, cold=True)
        command.finish(status)
        return command

    def weights(name):
        stored = np.load(max((tmp_path / name).glob("checkpoints/ckpt-*.npz")))
        return {key: stored[key] for key in stored if key.startswith("network")}

    train("first")
    kept = {path: path.stat().st_mtime_ns for path in cache.glob("*/*")}
    train("second")
    assert kept and kept == {path: path.stat().st_mtime_ns for path in cache.glob("*/*")}
    np.testing.assert_equal(weights("second"), weights("first"))

    for path in kept:
        os.truncate(path, 300)
    assert "Repeat the command" in train("third", 1).output
    assert not list(cache.iterdir())


def test_only_old_programs_beyond_the_limit_go(tmp_path, monkeypatch):
    monkeypatch.setattr(kept_programs, "MOST_BYTES", 25)
    monkeypatch.setenv(kept_programs.VARIABLE, str(tmp_path))
    monkeypatch.setenv("TF_XLA_FLAGS", "")
    (tmp_path / "xla-0").mkdir()
    for name, written in (
        ("xla_compile_cache_a", 3),
        ("xla_compile_cache_b", 1),
        ("xla_compile_cache_c", 2),
        ("mine", 0),
    ):
        (tmp_path / "xla-0" / name).write_bytes(bytes(10))
        os.utime(tmp_path / "xla-0" / name, (written, written))
    with kept_programs.in_use():
        assert sorted(os.listdir(tmp_path / "xla-0")) == [
            "mine",
            "xla_compile_cache_a",
            "xla_compile_cache_c",
        ]
