"""Keeps XLA's compiled updates between commands, which halves the wait for a first update.

XLA takes a stored program only if all that it computes is the same. Its switch holds for a whole
process, so only the commands set it.
"""

import contextlib
import hashlib
import os
import re
import shutil
import time
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import platformdirs

from tfa_ext import console
from tfa_ext.errors import TrainingError

VARIABLE = "TFA_EXT_CACHE"
MOST_BYTES = 256 * 2**20
_LEAST_FREE_BYTES = 2**30  # a program that cannot be written would stop the run
_SECS_IN_USE = 600  # another command may be about to read a newer one
_FLAG = "--tf_xla_persistent_cache"
_TENSORFLOWS = ("tensorflow", "tensorflow-cpu")
_CPU = Path("/proc/cpuinfo")


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    """Enter it before TensorFlow is loaded."""
    folder = _prepare()
    if folder is None:
        yield
        return
    flags = (f'{_FLAG}_directory="{folder}"', f"{_FLAG}_device_types=CPU")
    os.environ["TF_XLA_FLAGS"] = " ".join([*flags, os.environ.get("TF_XLA_FLAGS", "")])
    try:
        yield
    except Exception as error:
        is_of_a_file = re.fullmatch("(OutOfRange|DataLoss|NotFound)Error", type(error).__name__)
        if not (is_of_a_file and "xla_" in str(error)):
            raise
        shutil.rmtree(folder)
        raise TrainingError(
            f"A compiled update in {folder} could not be used, so that folder was deleted. "
            f"Repeat the command. XLA said: {error}"
        ) from error


def _prepare() -> Path | None:
    """A program is machine code, so each kind of processor has a folder of its own."""
    root = os.environ.get(VARIABLE, platformdirs.user_cache_dir("tfa_ext"))
    if not (root and _CPU.exists()):
        return None
    features = re.findall(r"^(?:flags|Features).*", _CPU.read_text(), re.M)[:1]
    cores = len(os.sched_getaffinity(0))  # XLA shares its loops out among them as it compiles
    builds = [each.version for name in _TENSORFLOWS for each in metadata.distributions(name=name)]
    kind = (features, cores, builds, os.getenv("XLA_FLAGS"))
    folder = Path(root, f"xla-{hashlib.sha256(repr(kind).encode()).hexdigest()[:16]}").absolute()
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if folder.stat().st_uid != os.getuid() or not os.access(folder, os.W_OK):
            raise PermissionError(f"{folder} is not yours to write")
        if shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
            raise OSError(f"{folder} is on a disk that is nearly full")
        _trim(folder.parent)
    except OSError as error:
        console.warn(
            f"Notice: compiled updates are not kept: {error}. Set {VARIABLE} to another folder, or "
            "to nothing."
        )
        return None
    return folder


def _trim(root: Path) -> None:
    """Deletes the oldest programs beyond `MOST_BYTES`."""
    found = []
    for path in root.glob("xla-*/xla_compile_cache*"):
        with contextlib.suppress(FileNotFoundError):  # another command is trimming too
            found.append((path.stat().st_mtime, path.stat().st_size, path))
    total = 0
    for written, size, path in sorted(found, reverse=True):
        total += size
        if total > MOST_BYTES and written < time.time() - _SECS_IN_USE:
            path.unlink(missing_ok=True)
