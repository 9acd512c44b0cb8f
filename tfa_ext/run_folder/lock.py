"""Keeps two runs out of one folder."""

import contextlib
import errno
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from tfa_ext import console
from tfa_ext.errors import ConfigError
from tfa_ext.supervision import status

LOCK_NAME = ".lock"
_SETTING = "train_eval.root_dir"
_PID_WIDTH = 16
_WAIT_SECS = 1.0  # a run that was just killed holds its lock until the system has cleared it away

# POSIX record locks do not exclude their own process, and closing any descriptor of the file
# drops them. So this process's locks are tracked here, by the folder's device and inode.
_held: dict[tuple[int, int], object] = {}


@contextlib.contextmanager
def lock_folder(path: str | os.PathLike[str]) -> Iterator[None]:
    """Holds the folder, creating it if need be, or raises ConfigError naming who does.

    The system releases the lock when the process ends, even by SIGKILL. Unlike `flock`, a record
    lock does not pass to forked children. The lock file stays behind and means nothing by itself.
    """
    folder = Path(path)
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            found = folder.stat()
            key = (found.st_dev, found.st_ino)
            if _held.setdefault(key, stack) is not stack:
                raise _in_use(folder, str(status.current.run_pid))
            stack.callback(_held.pop, key)
            descriptor = os.open(folder / LOCK_NAME, os.O_RDWR | os.O_CREAT, 0o666)
            stack.callback(os.close, descriptor)
            _acquire(descriptor, folder)
            os.lseek(descriptor, 0, os.SEEK_SET)
            os.write(descriptor, str(status.current.run_pid).ljust(_PID_WIDTH).encode())
        except OSError as error:
            raise ConfigError(
                f"Cannot write to {folder}: {error.strerror}. Choose another --root_dir.", _SETTING
            ) from error
        yield


def _acquire(descriptor: int, folder: Path) -> None:
    give_up_at = time.monotonic() + _WAIT_SECS
    while True:
        try:
            _lock(descriptor)
            return
        except (BlockingIOError, PermissionError):
            if time.monotonic() > give_up_at:
                os.lseek(descriptor, 0, os.SEEK_SET)
                holder = os.read(descriptor, _PID_WIDTH).decode(errors="replace").strip()
                raise _in_use(folder, holder or "unknown") from None
            time.sleep(0.05)
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
            console.warn(f"The file system of {folder} has no locks. Start no other run there.")
            return


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        os.lseek(descriptor, _PID_WIDTH, os.SEEK_SET)  # past the pid: locked bytes cannot be read
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _in_use(folder: Path, pid: str) -> ConfigError:
    return ConfigError(
        f"{folder} is in use by another run (pid {pid}). Stop that run, or choose another "
        "--root_dir.",
        _SETTING,
    )
