"""Writes a CSV row for each step of an evaluation."""

import contextlib
import csv
import datetime
import enum
import functools
import io
import pickle
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfa_ext.environments import endings, secrets
from tfa_ext.environments.notices import notify
from tfa_ext.environments.watched import Remembering
from tfa_ext.reporting import run_settings, tables
from tfa_ext.run_folder import atomic

_MOST_IN_AN_ARRAY = 1024
_MOST_COLUMNS = 16_384  # as many as a spreadsheet has
_MOST_NESTING = 8
_Cells = Iterator[tuple[str, Any]]


class Trace(contextlib.ExitStack):
    """Rows wait on disk until it is closed, since any step may bring a new column.

    The file is written after an error too, with the steps that led to it.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self._columns: dict[str, int] = {}
        self._safe = functools.lru_cache(1024)(endings.safe_name)
        with atomic.writing(path):
            self._rows = self.enter_context(tempfile.TemporaryFile(dir=path.parent))  # noqa: SIM115
        self._num_rows = 0
        self.callback(self._write)

    def begin(self, env: Remembering, policy: str, episode: int, seed: int) -> None:
        """Call it after a reset."""
        self._env, self._place = env, {"policy": policy, "episode": episode, "seed": seed}
        self._step, self._seen = 0, dict(self._cells("observation", env.observation))

    def add(self) -> None:
        """Call it after a step. Its row has the observation that the action was chosen for."""
        env, self._step = self._env, self._step + 1
        cells = {**self._place, "step": self._step, **self._seen}
        cells["policy"] = tables.inert(self._safe(str(cells["policy"])))
        info = {key: x for key, x in env.info.items() if not str(key).startswith("tfa_ext.")}
        for name, value in {**env.outcome, "info": info}.items():
            cells.update(self._cells(name, value))
        for name in [name for name in cells if name not in self._columns]:
            if len(self._columns) < _MOST_COLUMNS:
                self._columns[name] = len(self._columns)
            else:
                notify(f"The trace has only its first {_MOST_COLUMNS:,} columns.")
        row = {self._columns[name]: x for name, x in cells.items() if name in self._columns}
        with atomic.writing(self._path):
            self._rows.write(pickle.dumps(row))
        self._num_rows += 1
        self._seen = dict(self._cells("observation", env.observation))

    def _cells(self, name: str, value: Any, depth: int = _MOST_NESTING) -> _Cells:
        if not isinstance(value, Mapping | list | tuple | np.ndarray):
            yield name, self._cell(name, value)
        elif (value.size if isinstance(value, np.ndarray) else len(value)) > _MOST_IN_AN_ARRAY:
            notify(f"The trace leaves out {name}, which has over {_MOST_IN_AN_ARRAY:,} values.")
        elif isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
            numbers = value.astype(str).astype(float) if value.dtype == np.float32 else value
            yield from zip(_names(name, value.shape), numbers.ravel().tolist(), strict=True)
        elif isinstance(value, np.ndarray):
            yield from self._cells(name, value.tolist(), depth)
        elif depth:
            for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from self._cells(f"{name}/{self._safe(str(key))}", each, depth - 1)
        else:
            notify(f"The trace leaves out what is nested over {_MOST_NESTING} deep.")

    def _cell(self, name: str, value: Any) -> Any:
        """Any other object is only named, since its text may hold a password."""
        if isinstance(value, np.generic):
            value = float(str(value)) if value.dtype.kind == "f" else value.item()
        if isinstance(value, str | enum.Enum | datetime.date):
            text = value.name if isinstance(value, enum.Enum) else str(value)
            return tables.inert(run_settings.without_passwords(name, endings.safe_name(str(text))))
        if isinstance(value, int) and secrets.is_secret(str(value)):
            return self._safe(str(value))
        return value if isinstance(value, int | float | None) else f"<{type(value).__name__}>"

    def _write(self) -> None:
        if not self._num_rows:
            return
        self._rows.seek(0)
        with atomic.atomic_file(self._path) as file:
            text = io.TextIOWrapper(file, "utf-8", newline="")
            writer, places = csv.writer(text), range(len(self._columns))
            writer.writerow(self._columns)
            rows = (pickle.load(self._rows) for _ in range(self._num_rows))
            writer.writerows(map(row.get, places) for row in rows)
            text.detach()


@functools.lru_cache(256)
def _names(name: str, shape: tuple[int, ...]) -> list[str]:
    return ["/".join([name, *map(str, index)]) for index in np.ndindex(shape)]
