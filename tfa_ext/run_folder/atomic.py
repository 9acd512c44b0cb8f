"""Writes files and folders so that a crash or a full disk leaves the old ones whole."""

import contextlib
import errno
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import tensorflow as tf

from tfa_ext.errors import TrainingError

_PATIENCE_SECS = 1.0
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES, errno.EPERM)


class WriteError(TrainingError):
    """The run folder cannot be written to."""


class HeldOpen(WriteError):
    """A file cannot be replaced, since on Windows a program that reads it forbids that."""


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write `path` into an error that says what to do."""
    try:
        yield
    except (OSError, tf.errors.OpError) as error:
        cause = str(getattr(error, "strerror", None) or error).strip().splitlines()[0]
        is_full = getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT) or "No space" in cause
        fix = "The disk is full: free some space" if is_full else "Fix that"
        raise WriteError(
            f"Cannot write {path}: {cause}. {fix}, then repeat the command. Earlier checkpoints "
            "are unharmed."
        ) from error


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Yields a file that replaces `path` only once it is complete and on disk."""
    partial = _sibling(path, "partial")
    with writing(path):
        try:
            with open(partial, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            _move(partial, path)
        finally:
            partial.unlink(missing_ok=True)
        if os.name == "posix":
            _sync_folder(path.parent)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode())


@contextlib.contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder that replaces `path` only once it is complete."""
    partial, old = _sibling(path, "partial"), _sibling(path, "old")
    with writing(path):
        recover_folder(path)
        partial.mkdir()
        try:
            yield partial
            if path.exists():
                _move(path, old)
            _move(partial, path)
        finally:
            recover_folder(path)


def recover_folder(path: Path) -> None:
    """Clears up after an `atomic_folder` that was cut short."""
    old = _sibling(path, "old")
    if old.exists() and not path.exists():
        old.rename(path)
    for leftover in (old, _sibling(path, "partial")):
        if leftover.exists():
            shutil.rmtree(leftover)


def _sibling(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


def _move(source: Path, target: Path) -> None:
    give_up_at = time.monotonic() + _PATIENCE_SECS
    while True:
        try:
            source.replace(target)
            return
        except PermissionError as error:
            if time.monotonic() > give_up_at:
                name = source if target.name.startswith(".") else target
                raise HeldOpen(
                    f"Cannot replace {name}. Close the program that has it open."
                ) from error
            time.sleep(0.05)


def _sync_folder(path: Path) -> None:
    """Makes a rename survive a power cut, on the file systems that offer to."""
    try:
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise
