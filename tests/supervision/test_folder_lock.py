"""Two runs cannot share a folder."""

import errno
import os
import subprocess
import sys

import filelock
import pytest

from tfa_ext.errors import ConfigError
from tfa_ext.run_folder import file_lock
from tfa_ext.run_folder.lock import lock_folder
from tfa_ext.supervision.process import children

HOLDER = """from tfa_ext.run_folder.lock import lock_folder
with lock_folder(sys.argv[1]):
    if not os.fork():
        print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="forks")
def test_the_lock_names_its_holder_and_dies_with_it_though_a_fork_lives_on(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with children.start_python(HOLDER, str(tmp_path), **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(ConfigError, match=f"pid {holder.pid}") as error, lock_folder(tmp_path):
            pass
        assert error.value.settings == ("train_eval.root_dir",)
        holder.kill()
        holder.wait()
        with lock_folder(tmp_path):
            pass


def test_the_lock_excludes_its_own_process_until_released(tmp_path, monkeypatch):
    monkeypatch.setattr(file_lock, "_WAIT_SECS", 0.05)
    with lock_folder(tmp_path / "new"):
        for _ in range(2):
            with pytest.raises(ConfigError, match=str(os.getpid())), lock_folder(tmp_path / "new"):
                pass
    with lock_folder(tmp_path / "new"):
        pass


def test_a_file_system_without_locks_is_used_with_a_warning(tmp_path, monkeypatch, capsys):
    def acquire(*_, **__):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock.FileLock, "acquire", acquire)
    with file_lock.holding(tmp_path / "new", lambda: ConfigError("in use")):
        assert (tmp_path / "new" / file_lock.LOCK_NAME).exists()
    assert "has no locks" in capsys.readouterr().err


def test_a_file_in_the_way_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="--root_dir"), lock_folder(tmp_path / "file"):
        pass
