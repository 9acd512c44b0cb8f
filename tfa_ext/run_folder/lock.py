"""Keeps two runs out of one folder, and keeps a run in the folder that it locked."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from tfa_ext import console
from tfa_ext.errors import ConfigError
from tfa_ext.run_folder import atomic, file_lock
from tfa_ext.run_folder.file_lock import LOCK_NAME
from tfa_ext.supervision import status

_SETTING = "train_eval.root_dir"


class HeldFolder:
    """A locked folder. It is known by its lock file, so it is found again after a move."""

    def __init__(self, path: Path, stack: contextlib.ExitStack) -> None:
        self.path, self._stack = path, stack
        self._take(path)

    def follow(self) -> bool:
        """Points `path` at wherever the folder is now. Returns False if that is a new one."""
        if self._is_ours(self.path / LOCK_NAME):
            return True
        before = self.path
        for file in psutil.Process().open_files():
            if Path(file.path).name == LOCK_NAME and self._is_ours(Path(file.path)):
                self.path = Path(file.path).parent
                console.warn(f"Notice: {before} was moved. The run goes on in {self.path}.")
                return True
        with atomic.writing(before.parent):
            parent = before.parent if os.access(before.parent, os.W_OK) else None
            self._take(Path(tempfile.mkdtemp(prefix=f"{before.name}-rescued-", dir=parent)))
        console.warn(
            f"Warning: {before} is gone, or is no longer this run's folder. The run saves to "
            f"{self.path} instead. Give that as --root_dir to resume it."
        )
        return False

    def _take(self, path: Path) -> None:
        def in_use() -> ConfigError:
            return ConfigError(
                f"{path} is in use by another run (pid {status.holder(path) or 'unknown'}). Stop "
                "that run, or choose another --root_dir.",
                _SETTING,
            )

        self._stack.enter_context(file_lock.holding(path, in_use))
        (path / status.PID_FILE).write_text(str(status.current.run_pid))
        self.path, self._identity = path, (path / LOCK_NAME).stat()

    def _is_ours(self, lock_file: Path) -> bool:
        try:
            return os.path.samestat(lock_file.stat(), self._identity)
        except OSError:
            return False


@contextlib.contextmanager
def lock_folder(path: str | os.PathLike[str]) -> Iterator[HeldFolder]:
    """Holds the folder, creating it if need be, or raises ConfigError naming who does.

    The system releases the lock when the process ends, even by SIGKILL. The lock file stays behind
    and means nothing by itself.
    """
    with contextlib.ExitStack() as stack:
        try:
            held = HeldFolder(Path(path), stack)
        except OSError as error:
            raise file_lock.cannot_write(path, error, _SETTING) from error
        yield held
