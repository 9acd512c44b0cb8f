"""Says why a run is not learning, from the numbers that it logs."""

import collections
import re
import statistics
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.trajectories.time_step import StepType
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedTensorSpec

from tfa_ext import console
from tfa_ext.run_folder.checkpoints import Counters
from tfa_ext.training.chief import Workers
from tfa_ext.training.metrics import Record

_LEAST_STEPS, _MOST_STEPS_UNREWARDED = 10_000, 500_000
_SHORTEST_WINDOW, _LONGEST_WINDOW = 50_000, 200_000  # steps
_FIRST_EPISODES = 20


class Diagnoser:
    """Enters each kind of trouble in `counters.diagnoses` once. Every worker makes the same calls.

    A solved task also has low entropy, a still policy and nothing left for its critic to explain.
    So those count only while the return is no better than that of the run's first episodes.

    Args:
        settings: The gin names of the settings in force, among which it finds one to suggest.
    """

    def __init__(
        self,
        counters: Counters,
        budget: int,
        settings: Mapping[str, str],
        action_spec: NestedTensorSpec,
        workers: Workers,
    ) -> None:
        self._counters, self._budget, self._settings = counters, budget, settings
        self._action_parts, self._workers = tf.nest.flatten(action_spec), workers
        self._span = max(_SHORTEST_WINDOW, min(_LONGEST_WINDOW, budget // 3))
        self._window: collections.deque[Record] = collections.deque()
        self._first_entropy: float | None = None
        self._was_rewarded = False  # since the window's last record

    def hear(self, rollout: Trajectory) -> None:
        """A reward that is the same at every step says nothing, unless an episode can end it."""
        is_real_step = np.asarray(rollout.step_type)[:, :-1] != StepType.LAST
        rewards = np.asarray(rollout.reward)[:, :-1][is_real_step]
        has_ended = not np.asarray(rollout.discount)[:, :-1][is_real_step].all()
        if rewards.any():
            self._was_rewarded |= bool(has_ended or rewards.max() > min(0, rewards.min()))

    def examine(self, record: Record) -> None:
        counters = self._counters
        was_rewarded = bool(self._workers.total([self._was_rewarded])[0])
        counters.has_seen_reward |= was_rewarded
        self._note_start(record)
        # Records that are very close in steps add nothing, and would make the window large.
        if (
            not self._window
            or record["env_steps"] >= self._window[-1]["env_steps"] + self._span / 100
        ):
            self._window.append(record | {"rewarded": was_rewarded})
            self._was_rewarded = False
        while (
            len(self._window) > 1
            and self._window[1]["env_steps"] <= counters.env_steps - self._span
        ):
            self._window.popleft()
        for kind, finding, change, pattern in self._findings():
            names = [name for name in self._settings if re.search(pattern, name)]
            if names and all(each["kind"] != kind for each in counters.diagnoses):
                message = f"{finding} Try {change.format(names[0])}."
                entry = {"env_steps": counters.env_steps, "setting": names[0], "message": message}
                counters.diagnoses.append({"kind": kind, **entry})
                console.warn(f"Diagnosis at {counters.env_steps:,} steps: {message}")

    def _note_start(self, record: Record) -> None:
        counters, returns = self._counters, self._counters.recent_returns
        if self._first_entropy is None:
            self._first_entropy = record.get("entropy")
        is_early = counters.episodes >= _FIRST_EPISODES and counters.env_steps <= self._span
        is_from_scratch = self._settings.get("train_eval.init_from", "None") == "None"
        if counters.return_to_beat is None and is_early and is_from_scratch and len(returns) > 1:
            error = statistics.stdev(returns) / len(returns) ** 0.5
            counters.return_to_beat = statistics.fmean(returns) + 2 * error

    def _findings(self) -> Iterator[tuple[str, str, str, str]]:
        """The kind, what was found, what to try, and a pattern for the setting's name."""
        counters, first, last = self._counters, self._window[0], self._window[-1]
        due = max(_LEAST_STEPS, min(_MOST_STEPS_UNREWARDED, 0.9 * self._budget))
        if not counters.has_seen_reward and counters.env_steps >= due:
            yield "no_reward", *self._about_the_search("No reward has been seen yet", first, last)
        if last["env_steps"] - first["env_steps"] < self._span:
            return
        if counters.env_steps >= due and self._has_lost_the_reward():
            unseen = f"No reward has been seen in the last {self._span:,} steps"
            yield "no_reward", *self._about_the_search(unseen, first, last)
        best = max(
            (x["episode_return"] for x in self._window if x["episode_return"] is not None),
            default=None,
        )
        bar = counters.return_to_beat
        if counters.has_seen_reward and (best is None or bar is None or best > bar):
            return
        stuck = f"The return is no better than at the start, and for {self._span:,} steps"
        is_often_rewarded = self._median("rewarded") == 1
        if self._median("bonus_scaled") < 1e-4:
            finding = f"{stuck} the bonus has been next to nothing."
            yield "bonus_faded", finding, "{} = 40000", r"Bonus\.scale_memory$"
        if is_often_rewarded and self._median("bonus_share") > 0.9:
            finding = f"{stuck} the bonus has drowned the reward."
            yield "bonus_drowns_reward", finding, "a lower {}", r"Bonus\w*\.coefficient$"
        if self._median("entropy") < self._least_entropy():
            finding = f"{stuck} the policy has hardly varied its actions."
            yield "entropy_collapsed", finding, "a higher {}", r"Agent\.entropy_coefficient$"
        elif self._median("kl") < 1e-6:
            finding = f"{stuck} the updates have not moved the policy."
            yield "policy_still", finding, "a higher {}", r"^(?!\w*Bonus)\w+\.learning_rate$"
        if is_often_rewarded and self._median("explained_variance_extrinsic") < 0.02:
            finding = f"{stuck} the critic has explained nothing of it."
            yield "critic_explains_nothing", finding, "{} = True", r"Agent\.use_rnns$"

    def _has_lost_the_reward(self) -> bool:
        """A task of costs pays nothing once it is solved, but then no episode has done better."""
        returns, best = self._counters.recent_returns, self._window[-1].get("best_episode_return")
        is_unpaid = not any(record["rewarded"] for record in self._window)
        return is_unpaid and best is not None and bool(returns) and returns[-1] < best

    def _about_the_search(self, unseen: str, first: Record, last: Record) -> tuple[str, str, str]:
        if "bonus_scaled" not in last and any(x.endswith("Agent.bonus") for x in self._settings):
            return (
                f"{unseen}, and nothing pays for exploring.",
                "{} = @RndBonus()",
                r"Agent\.bonus$",
            )
        more_steps = "a higher {}", r"\.num_environment_steps$"
        if "coverage" not in last:
            return f"{unseen}.", *more_steps
        if last["coverage"] > 1.01 * first["coverage"]:
            return f"{unseen}, but new states are still being found.", *more_steps
        finding = f"{unseen}, and no new states are being found."
        if self._settings.get("RndBonus.new_parts") == "False":
            return finding, "{} = True", r"Bonus\.new_parts$"
        if any(part.dtype.is_floating for part in self._action_parts):
            return finding, "a higher {}", r"\.action_repeat$"
        return finding, "a higher {}", r"Bonus\.breadth$"

    def _least_entropy(self) -> float:
        """Another choice in 300, or a twentieth of the first deviation."""
        sizes = [(part.shape.num_elements(), part.dtype.is_floating) for part in self._action_parts]
        if amounts := sum(size for size, is_amount in sizes if is_amount):
            return (self._first_entropy or 0.0) - 3 * amounts
        return 0.02 * sum(size for size, _ in sizes)

    def _median(self, name: str) -> Any:
        """NaN, which passes no comparison, for what the run does not log."""
        values = [record[name] for record in self._window if record.get(name) is not None]
        return statistics.median(values) if values else float("nan")
