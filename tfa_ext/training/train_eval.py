"""The entry point of training, for Python and for the command line."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tf_agents.agents.tf_agent import TFAgent

from tfa_ext import console, errors
from tfa_ext.algorithms import ALIASES
from tfa_ext.configuration import unused
from tfa_ext.configuration.bindings import Bindings, run_bindings
from tfa_ext.reporting import progress, run_files
from tfa_ext.supervision import phases
from tfa_ext.supervision.watch import Watching, watch
from tfa_ext.training import build, hardware
from tfa_ext.training.callbacks import Callback
from tfa_ext.training.chief import Workers
from tfa_ext.training.cluster import find_cluster
from tfa_ext.training.run import Run
from tfa_ext.training.settings import Settings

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

    agent: TFAgent = dataclasses.field(repr=False)
    metrics: list[dict[str, Any]] = dataclasses.field(repr=False)
    summary: dict[str, Any] = dataclasses.field(repr=False)
    root_dir: Path | None


class Rehearsal(NamedTuple):
    """What a dry run has shown."""

    unused: set[str]  # the names of the user's settings and macros that have no effect
    refusals: dict[str, str]  # for those of them that a run would refuse, why
    settings: dict[str, str]  # the text of each setting in force
    planned_peak_bytes: int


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
    sources, run = build.Sources.of(root_dir, gin_file, gin_param, settings), None
    try:
        with open_run(sources) as run:
            run.train(callbacks)
    except (phases.StopRequested, KeyboardInterrupt) as stop:
        if getattr(stop, "signal_number", True) is None:
            raise errors.TrainingError(f"Stopped: {stop}") from None
        if not (progress.in_notebook() and run):
            raise KeyboardInterrupt(*stop.args[1:]) from None
    root = run.root_dir
    metrics = [] if run.settings.dry_run else list(run_files.read_metrics(root))
    return RunResult(run.algorithm.agent, metrics, run.summary, root)


@contextlib.contextmanager
def open_run(sources: build.Sources) -> Iterator[Run]:
    """Yields a run that is ready to train, under its watch, its bindings and its folder's lock."""
    with (
        watch() as watching,
        run_bindings(ALIASES) as bindings,
        contextlib.ExitStack() as stack,
    ):
        with phases.phase("start-up"):
            run = _build_run(sources, bindings, watching, stack)
            settings = run.settings
            unused.refuse(build.find_unused(bindings, settings).refusals.values())
            if settings.dry_run:
                run.rehearse()
            else:
                run.start(watching, stack)
        yield run
    if not settings.dry_run:
        steps = run.counters.env_steps
        console.say(f"Finished at {steps:,} steps. The run is in {run.root_dir}.")


def rehearse(sources: build.Sources) -> Rehearsal:
    """A dry run that returns its unused settings, for a caller that judges several runs at once."""
    with (
        watch() as watching,
        run_bindings(ALIASES) as bindings,
        contextlib.ExitStack() as stack,
        phases.phase("start-up"),
    ):
        dry = sources._replace(overrides={**sources.overrides, "dry_run": True})
        run = _build_run(dry, bindings, watching, stack)
        found = build.find_unused(bindings, run.settings)
        run.rehearse()
        return Rehearsal(*found, run.settings_in_force(), run.planned_peak_bytes)


def _build_run(
    sources: build.Sources, bindings: Bindings, watching: Watching, stack: contextlib.ExitStack
) -> Run:
    """Writes nothing."""
    given = build.read_sources(bindings, sources)
    _configure(watching, given)
    cluster = None if given.dry_run else find_cluster()
    if cluster is not None:
        stack.enter_context(cluster.naming_the_lost())
    earlier, chosen = build.earlier_config(given), None
    if sources.owns_process and cluster is None and given.num_devices == 1:
        # A command first looks at the environment, so that a run on the CPU waits for no GPU.
        hardware.set_threads(given, None)
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # in case that runs TensorFlow
    else:
        chosen = hardware.choose_hardware(given, cluster)
        earlier = Workers(chosen.strategy).bytes_from_chief(earlier.encode()).decode()
    settings, info = build.complete_settings(bindings, given, earlier)
    takes_cpu = cluster is None and not hardware.wants_gpu(
        settings, info.time_step_spec.observation
    )
    chosen = chosen or hardware.choose_hardware(settings, None, hides_gpus=takes_cpu)
    chosen = chosen.on_cpu() if takes_cpu else chosen
    stack.enter_context(chosen.scope())
    _configure(watching, settings)
    if not settings.dry_run:
        bindings.describe_objects()
    return Run(settings, info, bindings, chosen, Workers(chosen.strategy))


def _configure(watching: Watching, settings: Settings) -> None:
    watching.configure(
        stall_timeout_secs=settings.stall_timeout_secs, memory_limit_gb=settings.memory_limit_gb
    )
