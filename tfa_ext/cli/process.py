"""Set-up that only a process of our own may have, and so is not done by the library."""

import atexit
import contextlib
import ctypes
import gc
import importlib
import logging
import os
import platform
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from tfa_ext.configuration import received
from tfa_ext.errors import ConfigError
from tfa_ext.supervision import phases
from tfa_ext.supervision.memory import limits

# Parameters of glibc's mallopt.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


@contextlib.contextmanager
def runs_hidden(folders: Iterable[Path]) -> Iterator[None]:
    """For `load_package`, since libraries try optional imports that a run's files could answer."""
    with contextlib.ExitStack() as stack:
        for folder in filter(received.is_run_folder, folders):
            stack.enter_context(received.code_hidden(folder))
        yield


def load_package() -> None:
    """Imports everything, and lets `module:Id` and gin's `import` find the working directory."""
    _tune_allocator()
    for pool in limits.THREAD_VARIABLES:
        os.environ.setdefault(pool, str(limits.cpu_limit()))
    with phases.phase("start-up"):
        gc.disable()  # it would walk TensorFlow's million objects again and again, to free none
        try:
            importlib.import_module("tfa_ext._api")
        except ImportError as error:
            raise ConfigError(f"{error}. `tfa-ext doctor` says what to install.") from error
        finally:
            gc.freeze()
            gc.enable()
            atexit.register(gc.unfreeze)  # or ale-py would report its classes as leaked
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).setLevel(logging.ERROR)


def _tune_allocator() -> None:
    """Makes glibc reuse a chunk's tensors, and not hand them back to be faulted in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 32 * 2**20)  # the most that glibc allows
        mallopt(_TRIM_THRESHOLD, 2**30)
        mallopt(_ARENA_MAX, 1)
