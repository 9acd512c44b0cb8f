"""Checkpoints: one `.npz` file each, with every variable by name and a JSON header."""

import contextlib
import dataclasses
import json
import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tfa_ext import console
from tfa_ext.errors import ConfigError, TrainingError
from tfa_ext.run_folder import atomic, migrations, npy
from tfa_ext.run_folder.history import History, Setup
from tfa_ext.state import is_own

BEST = "best.npz"
_HEADER = "header.json"
_NUMBERED = re.compile(r"ckpt-(\d+)\.npz")
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, RuntimeError)
"""What reading a damaged zip file can raise."""


class DamagedCheckpoint(ConfigError):
    """A checkpoint fails its checksums."""


@dataclasses.dataclass
class Counters:
    """How far a run has come."""

    env_steps: int = 0
    warm_up_steps: int = 0
    search_steps: int = 0  # among `env_steps`
    iterations: int = 0
    episodes: int = 0
    progress: float = 0.0  # how far the schedules have come, from 0 to 1
    annealing: float = 1.0  # the factor on an annealed learning rate
    wall_secs: float = 0.0
    eval_return: float | None = None
    eval_env_steps: int | None = None
    eval_actions: dict[str, Any] = dataclasses.field(default_factory=dict)  # their histograms
    initial_eval: dict[str, float] = dataclasses.field(default_factory=dict)  # before any update
    best_episode_return: float | None = None
    has_seen_reward: bool = False
    return_to_beat: float | None = None  # the most that the first episodes' mean could be by chance
    diagnoses: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    recent_returns: list[float] = dataclasses.field(default_factory=list)
    recent_lengths: list[float] = dataclasses.field(default_factory=list)
    recent_infos: list[dict[str, float]] = dataclasses.field(default_factory=list)
    recent_successes: list[float] = dataclasses.field(default_factory=list)  # along a route

    def forget_evaluation(self) -> None:
        self.eval_return = self.eval_env_steps = None

    def forget_episodes(self) -> None:
        self.best_episode_return, self.recent_returns, self.recent_lengths = None, [], []
        self.return_to_beat, self.recent_infos, self.has_seen_reward = None, [], False


@dataclasses.dataclass
class Snapshot:
    """What a checkpoint holds.

    Attributes:
        counters: How far the run had come.
        history: What trained it.
        arrays: Variables to write, or entries of a file that stays open to be read.
        format_version: That of `arrays`.
    """

    counters: Counters
    history: History
    arrays: Mapping[str, Any]
    format_version: int = migrations.FORMAT_VERSION

    def upgrade(self, variables: Mapping[str, Any]) -> None:
        """Gives `arrays` this release's names. `variables` are those of a new agent."""
        self.arrays = migrations.upgrade_state(
            self.format_version, self.arrays, variables, self.history.setup.settings
        )
        self.format_version = migrations.FORMAT_VERSION


def serialize(snapshot: Snapshot, file: BinaryIO) -> None:
    """Reads one variable at a time, so saving takes no second copy of the agent."""
    header = {
        "format_version": snapshot.format_version,
        "counters": dataclasses.asdict(snapshot.counters),
        **snapshot.history.setup._asdict(),
        "changes": snapshot.history.changes,
        "arrays": list(snapshot.arrays),
    }
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_HEADER, json.dumps(header))
        for name, value in snapshot.arrays.items():
            array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
            if not is_own(name) and not _is_finite(array):  # a user may mean an infinity
                raise TrainingError(
                    f"The variable {name} is not finite, so no checkpoint was written and the last "
                    "one stands. Lower the learning rate, or scale the rewards."
                )
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                npy.write(array, entry)


def _is_finite(array: np.ndarray) -> bool:
    """Looks only at the extremes, which takes no memory. A NaN is both."""
    if array.dtype.kind != "f":
        return True
    return bool(np.isfinite([array.min(initial=0), array.max(initial=0)]).all())


def deserialize(file: Path | BinaryIO) -> Snapshot:
    """Checks each entry's CRC, and leaves the arrays on disk."""
    archive = zipfile.ZipFile(file)
    if name := archive.testzip():
        raise zipfile.BadZipFile(f"{name} fails its checksum")
    header = migrations.upgrade_header(json.loads(archive.read(_HEADER)))
    setup = Setup(**{name: header[name] for name in Setup._fields if name in header})
    return Snapshot(
        Counters(**header["counters"]),
        History(setup, header["changes"]),
        {name: npy.Entry(archive, f"{name}.npy") for name in header["arrays"]},
        header["format_version"],
    )


class Checkpoints:
    """A folder with the last few checkpoints, and the one that evaluated best."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._damaged: set[str] = set()

    def exist(self) -> bool:
        return bool(self._numbered())

    def latest(self) -> Snapshot:
        """Returns the newest checkpoint that is whole, with a warning for each that is not."""
        for _, path in reversed(self._numbered()):
            try:
                return _read(path, "It is passed over.")
            except DamagedCheckpoint as error:
                console.warn(f"Warning: {error}")
                self._damaged.add(path.name)
        raise ConfigError(
            f"There is no readable checkpoint in {self.folder}. Restore one from a backup, or "
            "choose another folder.",
            "train_eval.root_dir",
        )

    def best(self) -> Snapshot | None:
        """Returns None if no policy was evaluated. Raises `DamagedCheckpoint`."""
        fix = "Restore it from a backup, or ask for the policy 'latest'."
        return _read(self.folder / BEST, fix) if (self.folder / BEST).exists() else None

    def save(self, snapshot: Snapshot, keep: int) -> None:
        """Deletes old checkpoints only after the new one is on disk."""
        earlier = self._numbered()
        self._write(self.folder / f"ckpt-{earlier[-1][0] + 1 if earlier else 0:06d}.npz", snapshot)
        with atomic.writing(self.folder):
            for name in self._damaged:  # set aside, so as not to count as kept
                path = self.folder / name
                path.replace(path.with_suffix(".damaged"))
            self._damaged.clear()
            for _, path in self._numbered()[:-keep]:
                with contextlib.suppress(PermissionError):  # held open; the next save tries again
                    path.unlink()

    def save_best(self, snapshot: Snapshot) -> None:
        self._write(self.folder / BEST, snapshot)

    def _numbered(self) -> list[tuple[int, Path]]:
        matches = ((_NUMBERED.fullmatch(path.name), path) for path in self.folder.glob("ckpt-*"))
        return sorted((int(match[1]), path) for match, path in matches if match)

    def _write(self, path: Path, snapshot: Snapshot) -> None:
        with atomic.writing(self.folder):
            self.folder.mkdir(exist_ok=True)
        with atomic.atomic_file(path) as file:
            serialize(snapshot, file)


def _read(path: Path, if_damaged: str) -> Snapshot:
    try:
        return deserialize(path)
    except ConfigError:
        raise
    except PermissionError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    except (*DAMAGE, OSError) as error:
        raise DamagedCheckpoint(
            f"The checkpoint {path} is damaged ({error}). {if_damaged}"
        ) from error
