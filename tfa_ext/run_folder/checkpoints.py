"""Checkpoints: one `.npz` file each, with every variable by name and a JSON header."""

import contextlib
import dataclasses
import json
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tfa_ext import console
from tfa_ext.errors import ConfigError, TrainingError
from tfa_ext.run_folder import atomic
from tfa_ext.state import is_own

FORMAT_VERSION = 2
_HEADER = "header.json"
_NUMBERED = re.compile(r"ckpt-(\d+)\.npz")
DAMAGE = (zipfile.BadZipFile, EOFError, KeyError, ValueError, NotImplementedError, RuntimeError)


@dataclasses.dataclass
class Counters:
    """How far a run has come."""

    env_steps: int = 0
    warm_up_steps: int = 0
    iterations: int = 0
    episodes: int = 0
    wall_secs: float = 0.0
    eval_return: float | None = None
    eval_env_steps: int | None = None
    best_episode_return: float | None = None
    recent_returns: list[float] = dataclasses.field(default_factory=list)
    recent_lengths: list[float] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Snapshot:
    """What a checkpoint holds. `settings` maps gin names to the text of their values."""

    counters: Counters
    settings: dict[str, str]
    arrays: Mapping[str, Any]


def serialize(snapshot: Snapshot, file: BinaryIO) -> None:
    """Reads one variable at a time, so saving takes no second copy of the agent."""
    header = {
        "format_version": FORMAT_VERSION,
        "counters": dataclasses.asdict(snapshot.counters),
        "settings": snapshot.settings,
        "arrays": list(snapshot.arrays),
    }
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_HEADER, json.dumps(header))
        for name, value in snapshot.arrays.items():
            array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
            is_users = is_own(name)  # there an infinity may be meant
            if array.dtype.kind == "f" and not is_users and not np.isfinite(array).all():
                raise TrainingError(
                    f"The variable {name} is not finite, so no checkpoint was written and the last "
                    "one stands. Lower the learning rate, or scale the rewards."
                )
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)


def deserialize(file: BinaryIO) -> Snapshot:
    """Reads everything, which checks each entry's CRC."""
    with zipfile.ZipFile(file) as archive:
        header = json.loads(archive.read(_HEADER))
        if header["format_version"] > FORMAT_VERSION:
            raise ConfigError(
                f"This checkpoint has format {header['format_version']}, and this tfa_ext reads up "
                f"to {FORMAT_VERSION}. Upgrade tfa_ext."
            )
        arrays = {}
        for name in header["arrays"]:
            with archive.open(f"{name}.npy") as entry:
                arrays[name] = np.lib.format.read_array(entry, allow_pickle=False)
                if entry.read(1):
                    raise ValueError(f"{name} is longer than its shape")
    return Snapshot(Counters(**header["counters"]), header["settings"], arrays)


class Checkpoints:
    """A folder with the last few checkpoints, and the one that evaluated best."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._damaged: set[str] = set()

    @property
    def _best(self) -> Path:
        return self.folder / "best.npz"

    def exist(self) -> bool:
        return bool(self._numbered())

    def latest(self) -> Snapshot:
        """Returns the newest checkpoint that is whole, with a warning for each that is not."""
        for _, path in reversed(self._numbered()):
            if snapshot := self._read(path):
                return snapshot
        raise ConfigError(
            f"There is no readable checkpoint in {self.folder}. Restore one from a backup, or "
            "choose another folder.",
            "train_eval.root_dir",
        )

    def best(self) -> Snapshot | None:
        return self._read(self._best) if self._best.exists() else None

    def save(self, snapshot: Snapshot, keep: int) -> None:
        """Deletes old checkpoints only after the new one is on disk."""
        earlier = self._numbered()
        self._write(self.folder / f"ckpt-{earlier[-1][0] + 1 if earlier else 0:06d}.npz", snapshot)
        with atomic.writing(self.folder):
            for name in self._damaged - {self._best.name}:  # set aside, so as not to count as kept
                path = self.folder / name
                path.replace(path.with_suffix(".damaged"))
            self._damaged.clear()
            for _, path in self._numbered()[:-keep]:
                with contextlib.suppress(PermissionError):  # held open; the next save tries again
                    path.unlink()

    def save_best(self, snapshot: Snapshot) -> None:
        self._write(self._best, snapshot)

    def _numbered(self) -> list[tuple[int, Path]]:
        matches = ((_NUMBERED.fullmatch(path.name), path) for path in self.folder.glob("ckpt-*"))
        return sorted((int(match[1]), path) for match, path in matches if match)

    def _write(self, path: Path, snapshot: Snapshot) -> None:
        with atomic.writing(self.folder):
            self.folder.mkdir(exist_ok=True)
        with atomic.atomic_file(path) as file:
            serialize(snapshot, file)

    def _read(self, path: Path) -> Snapshot | None:
        try:
            with open(path, "rb") as file:
                return deserialize(file)
        except ConfigError:
            raise
        except PermissionError as error:
            raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
        except (*DAMAGE, OSError) as error:
            console.warn(f"Warning: the checkpoint {path} is damaged ({error}) and is passed over.")
            self._damaged.add(path.name)
            return None
