"""The entry point of training, for Python and for the command line."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tfa_ext import console, errors
from tfa_ext.agents.on_policy import OnPolicyAgent
from tfa_ext.configuration.bindings import run_bindings
from tfa_ext.reporting import progress, run_files
from tfa_ext.run_folder.lock import lock_folder
from tfa_ext.supervision import phases
from tfa_ext.supervision.watch import watch
from tfa_ext.training import build
from tfa_ext.training.cluster import find_cluster
from tfa_ext.training.loop import Callback
from tfa_ext.training.run import Run
from tfa_ext.training.settings import ALIASES

_Path = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class RunResult:
    """What `train_eval` returns.

    Attributes:
        agent: The trained agent.
        metrics: The records of `metrics.jsonl`, those from before a resumption included.
        summary: The content of `summary.json`. Empty after a dry run.
        root_dir: The run folder.
    """

    agent: OnPolicyAgent = dataclasses.field(repr=False)
    metrics: list[dict[str, Any]] = dataclasses.field(repr=False)
    summary: dict[str, Any] = dataclasses.field(repr=False)
    root_dir: Path | None


def train_eval(
    root_dir: _Path | None = None,
    *,
    gin_file: _Path | Iterable[_Path] = (),
    gin_param: str | Iterable[str] | Mapping[str, Any] = (),
    callbacks: Sequence[Callback] = (),
    **settings: Any,
) -> RunResult:
    """Trains an agent in `root_dir`, or resumes the run that is there.

    Bindings already made in gin apply, and gin is left as it was found. An interrupt saves the run;
    then a notebook gets the result, and a script gets `KeyboardInterrupt`.

    Args:
        root_dir: The run folder.
        gin_file: Paths or presets, such as 'rnd/cartpole.gin'. Later ones win.
        gin_param: Bindings as text, or a dict from gin names to any Python objects.
        callbacks: Each is called as `callback(record, agent)` for every logged record. If one
            returns True, the run finishes there.
        **settings: Any `train_eval.*` setting, such as `env_name` or `algorithm='acktr'`.

    Raises:
        ConfigError: The run was refused before training.
        TrainingError: The run failed. What could be saved was.
    """
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise errors.refuse("callbacks", callbacks, "a list of functions of (record, agent)")
    sources = build.Sources(
        [gin_file] if isinstance(gin_file, str | os.PathLike) else gin_file,
        [gin_param] if isinstance(gin_param, str) else gin_param,
        settings if root_dir is None else {"root_dir": root_dir, **settings},
    )
    runs: list[Run] = []
    try:
        execute(sources, callbacks, runs)
    except (phases.StopRequested, KeyboardInterrupt) as stop:
        if getattr(stop, "signal_number", True) is None:
            raise errors.TrainingError(f"Stopped: {stop}") from None
        if not (progress.in_notebook() and runs and runs[0].summary):
            raise KeyboardInterrupt(*stop.args[1:]) from None
    run = runs[0]
    root = run.settings.root_dir
    metrics = [] if run.settings.dry_run else list(run_files.read_metrics(root))
    return RunResult(run.agent, metrics, run.summary, root)


def execute(sources: build.Sources, callbacks: Sequence[Callback], runs: list[Run]) -> None:
    """Does the work. The run is added to `runs` as soon as it exists, so it outlives an error."""
    with (
        watch() as watching,
        run_bindings(ALIASES) as bindings,
        contextlib.ExitStack() as stack,
    ):
        with phases.phase("start-up"):
            given = build.read_sources(bindings, sources)
            watching.configure(
                stall_timeout_secs=given.stall_timeout_secs, memory_limit_gb=given.memory_limit_gb
            )
            settings, info = build.complete_settings(bindings, given)
            cluster = None if settings.dry_run else find_cluster()
            if cluster is not None:
                stack.enter_context(cluster.naming_the_lost())
            runs.append(run := Run(settings, info, bindings, cluster))
            if settings.dry_run:
                run.check_environment()
                return
            if cluster is None or cluster.index == 0:
                stack.enter_context(lock_folder(settings.root_dir))
            run.start(watching, stack)
        run.train(callbacks)
    console.say(f"Finished at {run.counters.env_steps:,} steps. The run is in {settings.root_dir}.")
