"""Runs a search in a folder, from which it can be resumed."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tfa_ext import console, errors
from tfa_ext.environments.simulator import Simulators
from tfa_ext.reporting import run_files
from tfa_ext.reporting.progress import Progress
from tfa_ext.run_folder import atomic
from tfa_ext.run_folder.checkpoints import DAMAGE
from tfa_ext.saved_states.route import Route
from tfa_ext.saved_states.search import Search
from tfa_ext.supervision import phases
from tfa_ext.supervision.memory import usage
from tfa_ext.training.settings import Settings

_FORMAT = 1
_STEPS_BETWEEN_RECORDS = 16_000


def run_search(
    simulators: Simulators,
    settings: Settings,
    root: Callable[[], Path],
    budget: int,
    given: Route | None = None,
) -> tuple[Route, list[dict[str, Any]]]:
    """Goes on until the folder's search has taken `budget` steps, and writes its route.

    Returns that route, and the search's records so far. The last is of its end.
    """
    seed = settings.random_seed if given is None else given.seed
    identity: dict[str, Any] = {"format": _FORMAT, "seed": seed}
    identity |= {"task": simulators.info.task, "frames": simulators.info.layout.summary()}
    stored = _read(root() / run_files.SEARCH, identity)
    records = json.loads(str(stored["records"])) if stored else []
    most = max(budget, records[-1]["env_steps"] if records else 0)
    with phases.phase("search"), contextlib.closing(Search(simulators, seed, most)) as search:
        if stored:
            console.say(f"Resuming the search from {records[-1]['env_steps']:,} steps.")
            search.restore(stored)
        else:
            search.warm_up()
            if given is not None:
                search.follow(given)
        progress, began = Progress("search", search.steps, budget), time.monotonic()
        before, saved_at = records[-1]["wall_secs"] if records else 0.0, began

        def record() -> dict[str, Any]:
            clock = {"env_steps": search.steps, "wall_secs": before + time.monotonic() - began}
            return clock | search.metrics() | {"rss_bytes": usage.tree_rss()}

        def save() -> None:
            own: dict[str, Any] = {"identity": identity, "records": [*records, record()]}
            own = {name: json.dumps(value) for name, value in own.items()}
            with phases.phase("save"), atomic.atomic_file(root() / run_files.SEARCH) as file:
                np.savez_compressed(file, **search.arrays(), **own)
            if len((route := search.route).actions):
                with phases.phase("save"), atomic.atomic_file(root() / run_files.ROUTE) as file:
                    _with_rewards(route, simulators).write(file)

        try:
            while search.steps < budget:
                search.advance()
                if not records or search.steps >= records[-1]["env_steps"] + _STEPS_BETWEEN_RECORDS:
                    records.append(record())
                progress.show(search.steps, records[-1])
                if time.monotonic() > saved_at + settings.checkpoint_interval_secs:
                    save()
                    saved_at = time.monotonic()
        except phases.StopRequested:  # it comes while a burst is played, before any is kept
            save()
            console.say(f"Saved at {search.steps:,} steps. The same command resumes.")
            raise
        save()
        progress.show(search.steps, record(), last=True)
        return search.route, [*records, record()]


def _with_rewards(route: Route, simulators: Simulators) -> Route:
    rewards = [steps.reward[0] for _, steps in route.replay(simulators)]
    return dataclasses.replace(route, rewards=np.array(rewards[1:]))


def _read(path: Path, identity: dict[str, Any]) -> dict[str, Any] | None:
    if not path.exists():
        return None
    try:
        with open(path, "rb") as file:
            arrays = dict(np.lib.npyio.NpzFile(file))
        theirs = json.loads(str(arrays["identity"]))
    except DAMAGE as error:
        message = f"{path} is damaged: {error}. Restore it, or delete it to search afresh."
        raise errors.ConfigError(message, "train_eval.root_dir") from error
    if others := [name for name in identity if theirs.get(name) != identity[name]]:
        raise errors.ConfigError(
            f"{path} is of a search with another {others[0]}: {theirs.get(others[0])}. Nothing was "
            "changed. Repeat its command, or choose a new --root_dir.",
            "train_eval.root_dir",
        )
    return arrays
