"""Plays a finished or running run's policy on a single environment, as that run configured it."""

import contextlib
import json
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfa_ext import console
from tfa_ext.agents.on_policy import OnPolicyAgent
from tfa_ext.configuration.bindings import run_bindings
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
from tfa_ext.training.settings import ALIASES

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
            agent = build.build_agent(settings, info)
            restoring.check_resumable(snapshot, agent.state_variables(), {})
            restoring.restore(snapshot, agent.state_variables())
            agent.eval_policy.random.state.assign([seed, 0])
            viewer = stack.enter_context(load_viewer(settings.env_name, seed))
            greedy = settings.eval_greedy if greedy is None else greedy
            evaluator = Evaluator(agent, viewer, greedy, settings.max_eval_episode_steps)
            film = Video(video, _FRAMES_PER_SEC.get(info.kind, 30.0)) if video else None
            spectator = _Spectator(agent, viewer, "MontezumaRevenge" in info.env_id, film)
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
        self, agent: OnPolicyAgent, viewer: Any, has_rooms: bool, video: Video | None
    ) -> None:
        self._viewer, self._has_rooms, self._video = viewer, has_rooms, video
        self._novelty = agent.bonus and tf.function(agent.bonus.novelty_of, autograph=False)
        self.rooms: set[int] = set()

    def watch(self, step: Any) -> None:
        if self._has_rooms:
            self.rooms.add(int(self._viewer.ram()[_ROOM_ADDRESS]))
        if self._video is not None:
            bonus = float(self._novelty(step.observation)[0]) if self._novelty else None
            self._video.add(self._viewer.render(), bonus)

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
