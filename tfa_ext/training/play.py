"""Plays a finished or running run's policy on a single environment, as that run configured it."""

import contextlib
import json
from pathlib import Path

import numpy as np
import tensorflow as tf
from tf_agents.trajectories import time_step as ts
from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext import console
from tfa_ext.algorithms import ALIASES
from tfa_ext.bonuses.runner import BonusRunner
from tfa_ext.configuration.bindings import run_bindings
from tfa_ext.environments.batched import Viewer
from tfa_ext.environments.loading import inspect_environment, load_viewer
from tfa_ext.reporting import run_files
from tfa_ext.reporting.intervals import mean_interval
from tfa_ext.reporting.video import Video
from tfa_ext.run_folder import atomic, restoring
from tfa_ext.run_folder.checkpoints import Checkpoints, Snapshot
from tfa_ext.supervision import phases
from tfa_ext.supervision.watch import watch
from tfa_ext.training import build, hardware
from tfa_ext.training.evaluation import Evaluator

_ROOM_ADDRESS = 3  # in the RAM of Montezuma's Revenge
_FRAMES_PER_SEC = {"atari": 15.0}  # real time, at four frames a step


def replay(
    root: Path, which: str, greedy: bool | None, num_episodes: int, seed: int, video: Path | None
) -> None:
    """Prints the scores and writes them to `evaluation.json`. `greedy=None` is the run's choice."""
    with watch(), run_bindings(ALIASES) as bindings, contextlib.ExitStack() as stack:
        with phases.phase("start-up"):
            snapshot, which = _choose(Checkpoints(root / "checkpoints"), which)
            sources = build.Sources([root / run_files.CONFIG], (), {"num_devices": 1})
            settings = build.read_sources(bindings, sources)
            info = inspect_environment(settings.env_name)
            hardware.choose_hardware(settings, None)
            algorithm = build.build_algorithm(settings, info)
            restoring.check_resumable(snapshot, algorithm.state_variables(), {})
            restoring.restore(snapshot, algorithm.state_variables())
            viewer = stack.enter_context(load_viewer(settings.env_name, seed))
            greedy = settings.eval_greedy if greedy is None else greedy
            policy = algorithm.policy("greedy" if greedy else "sample")
            policy.restart_random(seed)
            evaluator = Evaluator(policy, viewer, settings.max_eval_episode_steps)
            title = algorithm.bonus.bonus.title if algorithm.bonus else ""
            film = Video(video, _FRAMES_PER_SEC.get(info.kind, 30.0), title) if video else None
            spectator = _Spectator(algorithm.bonus, viewer, "MontezumaRevenge" in info.env_id, film)
            stack.callback(spectator.stop_filming)
        steps = snapshot.counters.env_steps
        console.say(f"Environment {viewer.protocol}")
        console.say(
            f"The {which} policy, from {steps:,} steps, {'greedy' if greedy else 'sampling'}:"
        )
        returns = []
        with phases.phase("evaluate"):
            for number in range(1, num_episodes + 1):
                (episode,) = evaluator.run(1, spectator.watch)
                spectator.stop_filming()
                returns.append(episode.raw_return)
                console.say(
                    f"  episode {number}: {episode.raw_return:,.6g} in {episode.length:,} steps"
                )
        mean, half_width = mean_interval(returns)
        interval = f" +/- {half_width:,.3g} (95% interval of the mean)" if num_episodes > 1 else ""
        console.say(f"Mean return {mean:,.6g}{interval}")
        if spectator.rooms:
            console.say(f"Rooms visited: {', '.join(map(str, sorted(spectator.rooms)))}")
        if video:
            console.say(f"The first episode is in {video}.")
        result = {"policy": which, "greedy": greedy, "env_steps": steps, "returns": returns}
        atomic.write_text(
            root / run_files.EVALUATION,
            json.dumps(result | {"rooms": sorted(spectator.rooms)}) + "\n",
        )


class _Spectator:
    """Looks at each step for what the vector environment hides: the screen and the RAM."""

    def __init__(
        self, bonus: BonusRunner | None, viewer: Viewer, has_rooms: bool, video: Video | None
    ) -> None:
        self._bonus, self._viewer, self._has_rooms, self._video = bonus, viewer, has_rooms, video
        self.rooms: set[int] = set()

    def watch(self, action: np.ndarray | None, step: ts.TimeStep) -> None:
        if self._has_rooms and (ram := self._viewer.ram()) is not None:
            self.rooms.add(int(ram[_ROOM_ADDRESS]))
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
        taken, *outcome = (_two_columns(each, each) for each in parts)
        rollout = Trajectory(step_type, observation, taken, (), *outcome)
        return float(self._bonus.score(rollout).raw[0, 0])

    def stop_filming(self) -> None:
        if self._video is not None:
            self._video.close()
            self._video = None


def _choose(checkpoints: Checkpoints, which: str) -> tuple[Snapshot, str]:
    if which == "best":
        if best := checkpoints.best():
            return best, which
        console.warn("Notice: this run has no evaluated policy, so the latest is played.")
    return checkpoints.latest(), "latest"


def _two_columns(first: np.ndarray, second: np.ndarray) -> tf.Tensor:
    return tf.constant(np.stack([first, second], 1))
