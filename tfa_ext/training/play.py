"""Plays a finished or running run's policy on a single environment, as that run configured it."""

import contextlib
import json
from pathlib import Path

import numpy as np
import tensorflow as tf
from tf_agents.trajectories import time_step as ts
from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext import console
from tfa_ext.environments.batched import Viewer
from tfa_ext.environments.loading import load_viewer
from tfa_ext.exploration.runner import BonusRunner
from tfa_ext.reporting import intervals, run_files
from tfa_ext.reporting.routes import Routes
from tfa_ext.reporting.video import Video
from tfa_ext.run_folder import atomic
from tfa_ext.supervision import phases
from tfa_ext.supervision.watch import watch
from tfa_ext.training import evaluation
from tfa_ext.training.load import GinParam, restored
from tfa_ext.training.metrics import info_means

_FRAMES_PER_SEC = {"atari": 15.0}  # real time, at four frames a step


def replay(
    root: Path,
    which: str,
    greedy: bool | None,
    num_episodes: int,
    seed: int,
    video: Path | None,
    gin_param: GinParam = (),
) -> None:
    """Prints the scores and writes them to `evaluation.json`. `greedy=None` is the run's choice."""
    with watch(), contextlib.ExitStack() as stack:
        with phases.phase("start-up"):
            run = stack.enter_context(restored(root, which, gin_param))
            algorithm, settings, info, which, counters, changed = run
            steps, info = counters.env_steps, evaluation.look_at_environment(settings, info)
            limit, named = (
                evaluation.step_limit(settings, info),
                evaluation.environment_of(settings),
            )
            viewer = stack.enter_context(load_viewer(**named, seed=seed))
            greedy = settings.eval_greedy if greedy is None else greedy
            policy = algorithm.policy("greedy" if greedy else "sample")
            policy.restart_random(seed)
            evaluator = evaluation.Evaluator(policy, viewer, limit)
            evaluator.take_policy(counters.recent_lengths)
            title = algorithm.bonus.bonus.title if algorithm.bonus else ""
            film = Video(video, _FRAMES_PER_SEC.get(info.kind, 30.0), title) if video else None
            routes = Routes(info.env_id, viewer)
            spectator = _Spectator(algorithm.bonus, viewer, routes, film)
            stack.callback(spectator.stop_filming)
        console.say(f"Environment {viewer.protocol}")
        console.say(
            f"The {which} policy, from {steps:,} steps, {'greedy' if greedy else 'sampling'}:"
        )
        returns, infos = [], []
        with phases.phase("evaluate"):
            for number in range(1, num_episodes + 1):
                (episode,) = evaluator.run(1, spectator.watch)
                spectator.stop_filming()
                returns.append(episode.raw_return)
                infos.append(episode.info)
                console.say(
                    f"  episode {number}: {_plain(episode.raw_return)} in {episode.length:,} steps"
                )
        mean, low, high = intervals.mean(returns)
        interval = (
            ""
            if low is None or high is None
            else f" (95% interval {_plain(low)} to {_plain(high)})"
        )
        numbers = info_means("", infos)
        for key, value in numbers.items():
            console.say(f"Mean {key} {_plain(value)}")
        console.say(f"Mean return {_plain(mean)}{interval}")
        if routes.rooms:
            console.say(f"Rooms visited: {', '.join(map(str, routes.rooms))}")
        if video:
            console.say(f"The first episode is in {video}.")
        if changed:  # a report would show it as the run's own
            console.say(f"The result is not stored, since the run had another {changed[0]}.")
            return
        result = {"policy": which, "greedy": greedy, "env_steps": steps, "returns": returns}
        _store(root, result | {"info": numbers, "rooms": routes.rooms}, routes.picture())


def _plain(value: float) -> str:
    """Six significant digits, and no exponent however large it is."""
    return f"{value:,.0f}" if abs(value) >= 1e5 else f"{value:,.6g}"


def _store(root: Path, result: dict[str, object], picture: bytes | None) -> None:
    try:
        atomic.write_text(root / run_files.EVALUATION, json.dumps(result) + "\n")
        if picture is not None:
            with atomic.atomic_file(root / run_files.ROUTES) as file:
                file.write(picture)
            console.say(f"Where the agent went is drawn in {root / run_files.ROUTES}.")
    except atomic.WriteError as error:
        console.warn(f"Notice: the result is not stored in {root}: {error.__cause__}")


class _Spectator:
    """Looks at each step for what a batch hides: the screen and the agent's place."""

    def __init__(
        self, bonus: BonusRunner | None, viewer: Viewer, routes: Routes, video: Video | None
    ) -> None:
        self._bonus, self._viewer, self._routes, self._video = bonus, viewer, routes, video

    def watch(self, action: np.ndarray | None, step: ts.TimeStep) -> None:
        self._routes.note(is_first=action is None)
        if self._video is not None:
            self._video.add(self._viewer.render(), self._score(action, step))
        self._before = step

    def _score(self, action: np.ndarray | None, step: ts.TimeStep) -> float | None:
        """The raw bonus of the transition into `step`, as a rollout of that one would get it."""
        if self._bonus is None or action is None:
            return None if self._bonus is None else 0.0
        step_type, observation = tf.nest.map_structure(
            _two_columns,
            (self._before.step_type, self._before.observation),
            (step.step_type, step.observation),
        )
        parts = (action, step.step_type, step.reward, step.discount)
        taken, *outcome = tf.nest.map_structure(_two_columns, parts, parts)
        rollout = Trajectory(step_type, observation, taken, (), *outcome)
        return float(self._bonus.score(rollout).raw[0, 0])

    def stop_filming(self) -> None:
        if self._video is not None:
            self._video.close()
            self._video = None


def _two_columns(first: np.ndarray, second: np.ndarray) -> tf.Tensor:
    return tf.constant(np.stack([first, second], 1))
