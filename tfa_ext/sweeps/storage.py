"""Opens a sweep's database, and turns its failures into errors that say what to do."""

import contextlib
import random
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

import optuna
import sqlalchemy
from optuna.storages import RDBStorage
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from tfa_ext.errors import ConfigError, TrainingError

_SECS_TO_SET_UP = 10.0


def open_file(path: Path) -> RDBStorage:
    try:
        # A path may hold characters that a URL cannot.
        return RDBStorage("sqlite://", {"creator": lambda: sqlite3.connect(path)})
    except (DBAPIError, RuntimeError) as error:
        raise ConfigError(
            f"Cannot open {path}: {_first_line(error)} Restore it, or choose a new --root_dir."
        ) from error


def open_url(url: str) -> RDBStorage:
    """Sweeps that start together all make the tables, so whichever is second tries again."""
    try:
        sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool).connect().close()
    except (SQLAlchemyError, ImportError, ValueError) as error:
        raise ConfigError(
            f"Cannot open --storage: {_first_line(error).replace(url, '...')} Give a URL such as "
            "postgresql://user@host/studies, and install its driver."
        ) from error
    give_up_at = time.monotonic() + _SECS_TO_SET_UP
    while True:
        try:
            return RDBStorage(url, {"pool_pre_ping": True})
        except Exception as error:  # of SQLAlchemy, Alembic or Optuna, by how far the other had got
            if time.monotonic() > give_up_at:
                raise ConfigError(
                    f"Cannot keep a study in --storage: {_first_line(error)} Give a database that "
                    "you may make tables in, and that is empty or Optuna's."
                ) from error
            time.sleep(random.uniform(0.1, 0.5))


@contextlib.contextmanager
def naming_failures() -> Iterator[None]:
    """For the whole of a sweep."""
    try:
        yield
    except optuna.exceptions.UpdateFinishedTrialError as error:
        raise TrainingError(
            "Another sweep has ended a trial of this one, so one folder is a copy of the other. Go "
            "on with one of them, and give any other machine a new --root_dir."
        ) from error
    except (SQLAlchemyError, optuna.exceptions.StorageInternalError) as error:
        raise TrainingError(
            f"The study's database failed: {_first_line(error)} The runs have saved. Fix that, "
            "then repeat the command. `tfa-ext doctor` checks Optuna's version."
        ) from error
    except OSError as error:
        raise TrainingError(
            f"The sweep cannot use its folder: {error}. Fix that, then repeat the command."
        ) from error


def _first_line(error: BaseException) -> str:
    return str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".") + "."
