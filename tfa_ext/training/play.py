"""Plays stored runs and baselines, one episode at a time and all on the same seeds."""

import contextlib
import dataclasses
import json
import os
import random
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tf_agents.trajectories import time_step as ts

from tfa_ext import compat, console, errors
from tfa_ext.acting.actor import Actor
from tfa_ext.acting.collector import Episode
from tfa_ext.configuration import gin_internals, received
from tfa_ext.environments import source
from tfa_ext.environments.batched import Viewer
from tfa_ext.environments.loading import load_viewer
from tfa_ext.reporting import run_files
from tfa_ext.reporting.routes import MAZES, Routes
from tfa_ext.reporting.video import Video
from tfa_ext.run_folder import atomic
from tfa_ext.supervision import phases
from tfa_ext.training import baselines as baselines_lib
from tfa_ext.training import evaluation
from tfa_ext.training.action_counts import ActionCounts
from tfa_ext.training.baselines import Baseline, Player
from tfa_ext.training.load import GinParam, restored
from tfa_ext.training.metrics import info_means
from tfa_ext.training.side_by_side import Comparison, plain
from tfa_ext.training.spectator import Spectator
from tfa_ext.training.trace import Trace

_Path = str | os.PathLike[str]
_FRAMES_PER_SEC = {"atari": 15.0}  # real time, at four frames a step
_EPISODES_ALONE, _EPISODES_TO_COMPARE = 10, 30


def evaluate(
    *root_dirs: _Path,
    baselines: Sequence[Baseline] = (),
    num_eval_episodes: int | None = None,
    random_seed: int = 0,
    policy: str = "best",
    greedy: bool | None = None,
    trace: _Path | None = None,
    video: _Path | None = None,
    gin_param: GinParam = (),
) -> Comparison:
    """Plays each run's policy and each baseline on the same seeds, and compares them.

    The first run is paired with each other run, and each run with each baseline. A run's result is
    also stored in its `evaluation.json`.

    Args:
        *root_dirs: Run folders, whose evaluations must have the same task.
        baselines: Each is 'random', a function from a raw observation to an action, or its name as
            'module:function'. A function with a parameter `info` gets that too. A class is made
            anew for each episode, and its instance is called.
        num_eval_episodes: For each policy. None is 10 for a single one, and 30 for several.
        random_seed: Decides the seeds of the episodes.
        policy: 'best' for the checkpoint that evaluated best, or 'latest'.
        greedy: False samples. None does as each run's evaluations did.
        trace: A .csv file for every step.
        video: An .mp4 file for the first run's first episode.
        gin_param: Bindings on top of every run's saved ones.
    """
    if not root_dirs or not all(isinstance(each, str | os.PathLike) for each in root_dirs):
        raise errors.refuse("root_dirs", root_dirs, "one or more folders, each as an argument")
    if not isinstance(baselines, list | tuple):
        raise errors.refuse("baselines", baselines, "a list, such as ['random']")
    is_alone = len(root_dirs) + len(baselines) == 1
    if num_eval_episodes is None:
        num_eval_episodes = _EPISODES_ALONE if is_alone else _EPISODES_TO_COMPARE
    count = errors.check_int("num_eval_episodes", num_eval_episodes)
    seeds = source.derive_seeds(errors.check_int("random_seed", random_seed, 0), 0, count)
    errors.check_choice("policy", policy, ("best", "latest"))
    greedy = greedy if greedy is None else errors.check_bool("greedy", greedy)
    film = run_files.output_path("video", video, ".mp4")
    steps = run_files.output_path("trace", trace, ".csv")
    roots = [Path(each).expanduser().absolute() for each in root_dirs]

    with compat.random_state_kept(), contextlib.ExitStack() as stack:
        with phases.phase("start-up"):
            for root in roots:
                run_files.check_is_run(root)
                stack.enter_context(received.code_hidden(root))
            rules = list(map(baselines_lib.find, baselines))
            runs = [_Run(root, policy, greedy, gin_param) for root in roots]
            for run in runs[1:]:
                run.check_same_task(runs[0])
        tracing = stack.enter_context(Trace(steps)) if steps else None
        match = _Match(list(seeds.values()), runs[0].max_steps, tracing, is_alone)
        for name, run in zip(root_dirs, runs, strict=True):
            run.play(match, os.fspath(name), film if run is runs[0] else None)
        for name, player in rules:
            with runs[0].viewer() as viewer:
                console.say(f"{name}, a baseline")
                match.play(name, viewer, player)
    if steps:
        console.say(f"Every step is in {steps}.")
    ours, theirs = list(match.played)[: len(runs)], list(match.played)[len(runs) :]
    pairs = [(ours[0], each) for each in ours[1:]] + [(x, y) for x in ours for y in theirs]
    return Comparison(match.seeds, match.played, pairs)


@dataclasses.dataclass
class _Match:
    """The rules that all the policies play by, and the episodes of each."""

    seeds: list[int]
    max_steps: float
    trace: Trace | None
    lists_episodes: bool
    played: dict[str, list[Episode]] = dataclasses.field(default_factory=dict)

    def play(
        self, name: str, viewer: Viewer, player: Player, spectator: Spectator | None = None
    ) -> tuple[list[Episode], ActionCounts]:
        def on_step(action: Any, step: ts.TimeStep) -> None:
            if spectator is not None:
                spectator.watch(action, step)
            if self.trace is not None and action is None:
                self.trace.begin(viewer.source.env, name, len(episodes) + 1, seed)
            elif self.trace is not None:
                self.trace.add()

        name, counts = _unique(name, self.played), ActionCounts(viewer.action_spec())
        episodes = self.played[name] = []
        with phases.phase("evaluate"):
            for seed in self.seeds:
                _seed_globally(seed)
                viewer.source.seed_next_episode(seed)
                choose = player(viewer, seed)
                episodes += evaluation.play_round(
                    viewer, 1, choose, self.max_steps, on_step, counts
                )
                if spectator is not None:
                    spectator.stop_filming()
                if self.lists_episodes:
                    score, length, _ = episodes[-1]
                    console.say(f"  episode {len(episodes)}: {plain(score)} in {length:,} steps")
        return episodes, counts


class _Run:
    """A stored run's policy, with the gin bindings that make its evaluation's environment."""

    def __init__(self, root: Path, policy: str, greedy: bool | None, gin_param: GinParam) -> None:
        with restored(root, policy, gin_param) as run:
            self._info = evaluation.look_at_environment(run.settings, run.info)
            limit = evaluation.step_limit(run.settings, self._info)
            self._bound = gin_internals.copy(gin_internals.BOUND)
        self._root, self._run = root, run
        self._greedy = run.settings.eval_greedy if greedy is None else greedy
        self.max_steps = evaluation.longest_episode(limit, run.counters.recent_lengths)

    def check_same_task(self, first: "_Run") -> None:
        ours, theirs = (
            each._info.task | {"max_eval_episode_steps": each._run.settings.max_eval_episode_steps}
            for each in (self, first)
        )
        if keys := sorted(key for key in ours | theirs if ours.get(key) != theirs.get(key)):
            raise errors.ConfigError(
                f"{first._root} and {self._root} are evaluated on tasks that differ in "
                f"{', '.join(keys)}, so their scores cannot be compared. Give both the same with "
                "--gin_param, or evaluate each by itself."
            )

    @contextlib.contextmanager
    def viewer(self, renders: bool = False) -> Iterator[Viewer]:
        """Only one is open at a time, since a simulator may allow no second."""
        with gin_internals.starting_from(self._bound):
            with phases.phase("start-up"):
                _seed_globally(0)  # so that every policy's copy is constructed alike
                viewer = load_viewer(
                    **evaluation.environment_of(self._run.settings), seed=0, renders=renders
                )
            with viewer:
                yield viewer

    def play(self, match: _Match, name: str, video: Path | None) -> None:
        algorithm, _, _, which, counters, changed = self._run
        policy = algorithm.policy("greedy" if self._greedy else "sample")

        def player(_: Viewer, seed: int) -> evaluation.Choose:
            policy.restart_random(seed)
            actor.refresh()
            return actor.choose

        with phases.phase("compile"):
            actor = Actor(policy, 1)
        title = algorithm.bonus.bonus.title if algorithm.bonus else ""
        film = Video(video, _FRAMES_PER_SEC.get(self._info.kind, 30.0), title) if video else None
        renders = bool(video) or self._info.env_id.startswith(MAZES)
        with self.viewer(renders) as viewer, contextlib.ExitStack() as stack:
            routes = Routes(self._info.env_id, viewer)
            spectator = Spectator(algorithm.bonus, viewer, routes, film)
            stack.callback(spectator.stop_filming)
            if not match.played:
                console.say(f"Environment {viewer.protocol}")
            mode = "greedy" if self._greedy else "sampling"
            mode += ", trained with saved states" * bool(counters.recent_successes)
            console.say(f"{name}, the {which} policy, from {counters.env_steps:,} steps, {mode}")
            episodes, counts = match.play(name, viewer, player, spectator)
        if routes.rooms:
            console.say(f"Rooms visited: {', '.join(map(str, routes.rooms))}")
        if video:
            console.say(f"The first episode is in {video}.")
        if changed:  # a report would show it as the run's own
            console.say(f"The result is not stored, since the run had another {changed[0]}.")
            return
        result = {
            "policy": which,
            "greedy": self._greedy,
            "env_steps": counters.env_steps,
            "returns": [each.raw_return for each in episodes],
            "info": info_means("", [each.info for each in episodes]),
            "rooms": routes.rooms,
            "actions": counts.histograms(),
        }
        _store(self._root, result, routes.picture())


def _seed_globally(seed: int) -> None:
    """For an environment or a baseline that draws from these."""
    random.seed(seed)
    np.random.seed(seed)


def _unique(name: str, taken: Collection[str]) -> str:
    names = [name, *(f"{name} ({number})" for number in range(2, len(taken) + 2))]
    return next(each for each in names if each not in taken)


def _store(root: Path, result: dict[str, object], picture: bytes | None) -> None:
    try:
        atomic.write_text(root / run_files.EVALUATION, json.dumps(result) + "\n")
        if picture is not None:
            with atomic.atomic_file(root / run_files.ROUTES) as file:
                file.write(picture)
            console.say(f"Where the agent went is drawn in {root / run_files.ROUTES}.")
    except atomic.WriteError as error:
        console.warn(f"Notice: the result is not stored in {root}: {error.__cause__}")
