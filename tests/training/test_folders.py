"""Run folders that are moved, copied, damaged, received, or on odd file systems."""

import contextlib
import errno
import json
import os
import shutil
import stat
from pathlib import Path

import pytest
from commands import TINY_NETWORK
from test_runs import contents

import tfa_ext
from tfa_ext.configuration import files
from tfa_ext.run_folder import atomic
from tfa_ext.run_folder.checkpoints import Checkpoints
from tfa_ext.run_folder.policy_export import PolicyExporter

pytestmark = pytest.mark.usefixtures("_without_xla", "_without_exports")
TINY = {
    "env_name": "CartPole-v1",
    "use_rnd": False,
    "num_parallel_environments": 2,
    "rollout_length": 16,
    "log_interval_steps": 32,
    "num_eval_episodes": 1,
}


@pytest.fixture(scope="module")
def original(tmp_path_factory, _without_xla, _without_exports):
    root = tmp_path_factory.mktemp("runs") / "original"
    tfa_ext.train_eval(root, gin_file="rnd/cartpole.gin", num_environment_steps=32, **TINY)
    return root


@pytest.fixture
def copy(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "copy"))


def steps_saved(root):
    return Checkpoints(root / "checkpoints").latest().counters.env_steps


@pytest.mark.parametrize("fate", ["moved", "deleted"])
def test_a_live_run_never_writes_into_a_folder_that_took_its_place(
    original, tmp_path, fate, capsys
):
    root = tmp_path / "run"

    def replace(record, _):
        if record["env_steps"] == 64:
            root.rename(tmp_path / "run-moved") if fate == "moved" else shutil.rmtree(root)
            shutil.copytree(original, root)

    result = tfa_ext.train_eval(
        root, gin_param=TINY_NETWORK, num_environment_steps=128, callbacks=[replace], **TINY
    )
    assert list(contents(root).values()) == list(contents(original).values())
    assert result.root_dir.name.startswith("run-moved" if fate == "moved" else "run-rescued-")
    assert str(result.root_dir) in capsys.readouterr().err
    assert steps_saved(result.root_dir) == 128 == tfa_ext.load(result.root_dir).env_steps
    assert [record["env_steps"] for record in result.metrics] == [32, 64, 96, 128]


def test_a_copys_gin_file_trains_the_copy(original, copy):
    before = contents(original)
    tfa_ext.train_eval(gin_file=copy / "operative_config.gin", num_environment_steps=64)
    assert steps_saved(copy) == 64 and contents(original) == before


def test_a_command_resumes_after_a_release_has_changed_its_presets(copy, tmp_path, monkeypatch):
    presets = Path(shutil.copytree(files.PRESETS, tmp_path / "presets"))
    for name, line in (
        ("cartpole", "ActorCriticNetwork.hidden_sizes = (7,)"),
        ("discrete", "ActorCriticNetwork.layer_norm = True\nRndPpoAgent.clip_ratio = 0.9"),
    ):
        with open(presets / "rnd" / f"{name}.gin", "a") as file:
            file.write(line)
    monkeypatch.setattr(files, "PRESETS", presets)
    command = {"gin_file": "rnd/cartpole.gin", "num_environment_steps": 64, **TINY}
    assert tfa_ext.train_eval(dry_run=True, **command).agent.network.weights[0].shape == (4, 7)
    agent = tfa_ext.train_eval(copy, gin_param="RndPpoAgent.gamma = 0.5", **command).agent
    assert agent.network.weights[0].shape == (4, 64)
    saved = (copy / "operative_config.gin").read_text()
    assert "clip_ratio = 0.2" in saved and "RndPpoAgent.gamma = 0.5" in saved


def test_evaluate_needs_neither_to_write_nor_a_whole_summary(copy, monkeypatch, capsys):
    (copy / "summary.json").write_text('{"status": "runn')

    def read_only(path, mode):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(atomic, "open", read_only, raising=False)  # permissions do not bind root
    before = contents(copy)
    print(tfa_ext.evaluate(copy, num_eval_episodes=1))
    said = capsys.readouterr()
    assert "Mean return" in said.out and "Read-only file system" in said.err
    assert contents(copy) == before


def test_a_damaged_summary_is_written_anew_by_repeating_the_command(copy):
    (copy / "summary.json").write_text('{"status": "runn')
    tfa_ext.train_eval(copy, env_name="CartPole-v1")
    summary = json.loads((copy / "summary.json").read_text())
    assert (summary["status"], summary["env_steps"]) == ("finished", 32)


def test_a_dry_run_checks_init_from(original, tmp_path):
    with pytest.raises(tfa_ext.ConfigError, match="root_dir of an earlier run"):
        tfa_ext.train_eval(init_from=tmp_path, dry_run=True, **TINY)
    with pytest.raises(tfa_ext.ConfigError, match="shape"):
        tfa_ext.train_eval(init_from=original, dry_run=True, **TINY | {"env_name": "Acrobot-v1"})


def test_a_mount_that_refuses_to_sync_a_folder(tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    code = errno.EINVAL
    atomic.write_text(tmp_path / "file", "new")
    assert (tmp_path / "file").read_text() == "new"
    code = errno.EIO
    with pytest.raises(tfa_ext.TrainingError, match="Cannot write"):
        atomic.write_text(tmp_path / "file", "newer")


@pytest.mark.parametrize("name", ["summary.json", "policy"])
def test_a_file_held_open_ends_no_run_but_a_stale_policy_fails_it(copy, monkeypatch, capsys, name):
    replace = Path.replace

    def as_on_windows(source, target):
        if name in (source.name, target.name):
            raise PermissionError(errno.EACCES, "The file is in use")
        return replace(source, target)

    def export(_, path):
        with atomic.atomic_folder(path):
            pass

    monkeypatch.setattr(PolicyExporter, "export", export)
    monkeypatch.setattr(Path, "replace", as_on_windows)
    monkeypatch.setattr(atomic, "_PATIENCE_SECS", 0.0)
    stale = pytest.raises(tfa_ext.TrainingError, match="its policy could not be brought up to date")
    with stale if name == "policy" else contextlib.nullcontext():
        tfa_ext.train_eval(copy, num_environment_steps=64)
    assert capsys.readouterr().err.count("Close the program that has it open") == 1
    assert steps_saved(copy) == 64
