"""The lock on a run's folder or a sweep's. It imports no TensorFlow, which a sweep never loads."""

import contextlib
import errno
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from tfa_ext import console
from tfa_ext.errors import ConfigError

LOCK_NAME = ".lock"
_WAIT_SECS = 1.0  # a run that was just killed holds its lock until the system has cleared it away
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


@contextlib.contextmanager
def holding(folder: Path, refusal: Callable[[], ConfigError]) -> Iterator[None]:
    """Creates the folder and keeps its lock file open. Raises `refusal()` if another holds it."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / LOCK_NAME
    lock = filelock.FileLock(path, _WAIT_SECS, thread_local=False, preserve_lock_file=True)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(lock)
        except filelock.Timeout:
            raise refusal() from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            console.warn(f"The file system of {folder} has no locks. Start no other run there.")
            stack.enter_context(path.open("ab"))
        yield


def cannot_write(folder: object, error: OSError, *settings: str) -> ConfigError:
    return ConfigError(
        f"Cannot write to {folder}: {error.strerror}. Choose another --root_dir.", *settings
    )
