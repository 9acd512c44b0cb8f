"""The entry point of a search that no training follows, for Python and for the command line."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tfa_ext import console, errors
from tfa_ext.configuration import unused
from tfa_ext.configuration.bindings import Bindings, run_bindings
from tfa_ext.environments.simulator import Simulators
from tfa_ext.reporting import run_files
from tfa_ext.reporting.video import Video
from tfa_ext.run_folder import atomic
from tfa_ext.run_folder.lock import lock_folder
from tfa_ext.run_folder.logs import line_of
from tfa_ext.saved_states.route import Route
from tfa_ext.saved_states.search import search_bytes
from tfa_ext.supervision import phases
from tfa_ext.supervision.memory import usage
from tfa_ext.supervision.watch import watch
from tfa_ext.training import build, hardware
from tfa_ext.training.searching import run_search
from tfa_ext.training.settings import Settings

_OURS = (
    *("root_dir", "env_name", "num_environment_steps", "random_seed", "route", "dry_run"),
    *("checkpoint_interval_secs", "memory_limit_gb", "stall_timeout_secs", "num_threads"),
)
_VIDEO = "route.mp4"


def search(
    root_dir: str | os.PathLike[str],
    *,
    gin_file: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] = (),
    gin_param: str | Iterable[str] | Mapping[str, Any] = (),
    **settings: Any,
) -> dict[str, Any]:
    """Searches an environment's saved states for a route, or resumes the search in `root_dir`.

    The arguments are as for `train_eval`. Returns the content of `summary.json`.
    """
    try:
        return search_from(build.Sources.of(root_dir, gin_file, gin_param, settings))
    except phases.StopRequested as stop:
        if stop.signal_number is None:
            raise errors.TrainingError(f"Stopped: {stop}") from None
        raise KeyboardInterrupt(stop.reason) from None


def search_from(sources: build.Sources) -> dict[str, Any]:
    with watch() as watching, run_bindings({}) as bindings:
        with phases.phase("start-up"):
            settings = build.read_sources(bindings, sources)
            watching.configure(
                stall_timeout_secs=settings.stall_timeout_secs,
                memory_limit_gb=settings.memory_limit_gb,
            )
            hardware.choose_hardware(settings, None, hides_gpus=True)
            simulators = Simulators(build.look_at_environment(bindings, settings))
            _refuse_unused(bindings)
            given = settings.route and Route.read(settings.route, simulators)
            needed = search_bytes(simulators, settings.num_environment_steps)
            fix = "Lower --num_environment_steps."
            usage.require_memory(needed, "The search", fix, "train_eval.num_environment_steps")
            planned = usage.tree_rss() + needed
            console.say(f"Environment {simulators.protocol}")
            console.say(f"Memory plan: this search needs up to {console.format_bytes(planned)}.")
        if settings.dry_run:
            return {}
        watching.configure(planned_peak_bytes=planned)
        return _search(simulators, settings, given, planned)


def _refuse_unused(bindings: Bindings) -> None:
    others = [f"train_eval.{name}" for name in vars(Settings()) if name not in _OURS]
    unused.declare("a search trains nothing", *others)
    unused.refuse(unused.find(bindings.table, {}, ["tfa_ext.load_environment"]).refusals.values())


def _search(
    simulators: Simulators, settings: Settings, given: Route | None, planned: int
) -> dict[str, Any]:
    with lock_folder(settings.root_dir) as folder:

        def root() -> Path:
            folder.follow()
            return folder.path

        names = {path.name for path in root().iterdir()}
        written = names & {run_files.SUMMARY, run_files.METRICS, run_files.ROUTE, _VIDEO}
        if run_files.CONFIG in names or (written and run_files.SEARCH not in names):
            message = f"{root()} holds other work than a search. Choose a new --root_dir."
            raise errors.ConfigError(message, "train_eval.root_dir")
        budget = settings.num_environment_steps
        route, records = run_search(simulators, settings, root, budget, given)
        summary: dict[str, Any] = {"status": "finished", "algorithm": "search"}
        summary["env_name"] = simulators.info.env_id
        summary |= records[-1] | {"peak_rss_bytes": usage.peak_tree_rss()}
        summary |= {"planned_peak_bytes": planned, "versions": hardware.versions()}
        with atomic.atomic_file(root() / run_files.METRICS) as file:
            file.writelines(map(line_of, records))
        atomic.write_text(root() / run_files.SUMMARY, json.dumps(summary, indent=2) + "\n")
        if not len(route.actions):
            console.say(
                f"No reward above the usual one was found in {summary['env_steps']:,} steps. With "
                "a higher --num_environment_steps, the same command searches on."
            )
            return summary
        console.say(
            f"With saved states, the best route earns {summary['best_return']:,g} in "
            f"{len(route.actions):,} steps. To learn it, give tfa-ext rnd "
            f"--route={root() / run_files.ROUTE}"
        )
        try:
            _film(route, simulators, root() / _VIDEO)
        except errors.Error as error:
            console.warn(f"Notice: there is no video of the route. {error}")
        return summary


def _film(route: Route, simulators: Simulators, path: Path) -> None:
    video = Video(path, 30, "")
    with phases.phase("evaluate"):
        try:
            for simulator, _ in route.replay(simulators, films=True):
                video.add(simulator.screen(), None)
        finally:
            video.close()
    console.say(f"The route is shown in {path}.")
