"""Says why a run is not learning, from its rewards and the numbers that it logs."""

import collections
import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedTensorSpec

from tfa_ext import console
from tfa_ext.reporting.intervals import standard_error
from tfa_ext.reporting.run_files import ROUTE_SUCCESS
from tfa_ext.run_folder.checkpoints import Counters
from tfa_ext.training.chief import Workers
from tfa_ext.training.metrics import Record
from tfa_ext.training.reward_signal import RewardSignal

_LEAST_STEPS, _MOST_STEPS_UNREWARDED = 10_000, 500_000
_SHORTEST_WINDOW, _LONGEST_WINDOW = 50_000, 200_000  # steps
_FIRST_EPISODES = 32
_STEP_SIZE = r"^(?!\w*Bonus)\w+\.(learning_rate|kl_clip)$"
_BUDGET, _MEMORY = r"\.num_environment_steps$", r"Agent\.use_rnns$"
_SEARCH = " If the simulator's state can be saved, `tfa-ext search` looks for a route to a reward."
_STUCK = "The return is no better than at the start, and"


class _Finding(NamedTuple):
    kind: str
    text: str
    change: str  # what to try, with a place for the setting's name
    pattern: str  # of that name


class Diagnoser:
    """Enters each kind of trouble in `counters.diagnoses` once. Every worker makes the same calls.

    A solved task also has low entropy, a still policy and nothing left for its critic to explain.
    So those count only while the return is no better than that of the run's first episodes.

    Args:
        settings: The gin names of the settings in force, among which it finds one to suggest.
        weights: Those that the policy learns.
        is_new_task: Whether the steps to come are the first on their task.
    """

    def __init__(
        self,
        counters: Counters,
        budget: int,
        settings: Mapping[str, str],
        action_spec: NestedTensorSpec,
        workers: Workers,
        weights: Sequence[tf.Variable] = (),
        is_new_task: bool = True,
    ) -> None:
        self._counters, self._budget, self._settings = counters, budget, settings
        self._action_parts, self._workers = tf.nest.flatten(action_spec), workers
        self._span = max(_SHORTEST_WINDOW, min(_LONGEST_WINDOW, budget // 3))
        self._knows_start = is_new_task or self._steps <= self._span
        self._signal = RewardSignal(action_spec)
        self._weights, self._first_norm = weights, tf.linalg.global_norm(weights)
        self._window: collections.deque[Record] = collections.deque()
        self._first_entropy: float | None = None
        self._highest_kl: float | None = None
        self._was_rewarded = False  # since the window's last record
        self._was_better = False
        self._first_episodes = 0  # how many had ended when the start was measured

    def hear(self, rollout: Trajectory) -> None:
        self._was_rewarded |= self._signal.is_in(rollout)

    def examine(self, record: Record, is_last: bool = False) -> None:
        counters = self._counters
        self._take_in(record)
        steps, budget = self._steps, self._budget - counters.search_steps
        is_long = steps - self._window[0]["steps"] >= self._span
        is_due = steps >= min(_MOST_STEPS_UNREWARDED, 0.9 * budget)
        can_judge = steps >= _LEAST_STEPS or (
            counters.iterations >= 10 and counters.episodes >= 200
        )
        is_final = is_last and can_judge
        finding = None
        if is_final or (is_due and steps >= _LEAST_STEPS):
            finding = self._about_rewards(is_long)
        if finding is None and is_final:
            if self._is_better():
                counters.diagnoses.clear()  # it was only slow to start
            elif self._is_better() is not None:
                finding = self._about_learning() or self._about_the_rest()
        elif finding is None and is_long:
            is_stuck = all(each["is_better"] is False for each in self._window)
            finding = self._about_learning() if is_stuck else None
        if finding and all(each["kind"] != finding.kind for each in counters.diagnoses):
            names = self._names(finding.pattern) or ["the learning rate"]
            message = f"{finding.text} Try {finding.change.format(' or '.join(names))}."
            message += _SEARCH * (finding.kind == "no_reward" and ROUTE_SUCCESS not in record)
            entry = {"env_steps": counters.env_steps, "setting": names[0], "message": message}
            counters.diagnoses.append({"kind": finding.kind, **entry})
            console.warn(f"Diagnosis at {counters.env_steps:,} steps: {message}")

    @property
    def _steps(self) -> int:
        """Those that the policy has learnt from."""
        return self._counters.env_steps - self._counters.search_steps

    def _take_in(self, record: Record) -> None:
        counters, window, returns = self._counters, self._window, self._counters.recent_returns
        was_rewarded = bool(self._workers.total([self._was_rewarded])[0])
        counters.has_seen_reward |= was_rewarded
        if self._first_entropy is None:
            self._first_entropy = record.get("entropy")
        if record.get("kl") is not None:
            self._highest_kl = max(record["kl"], self._highest_kl or 0.0)
        steps, budget = self._steps, self._budget - counters.search_steps
        enough = _FIRST_EPISODES if 3 * steps < budget else 2
        if counters.return_to_beat is None and self._knows_start and len(returns) >= enough:
            counters.return_to_beat, self._first_episodes = _upper_bound(returns), counters.episodes
        is_better = self._is_better()
        self._was_better |= bool(is_better)
        # Records that are very close in steps add nothing, and would make the window large.
        if not window or steps >= window[-1]["steps"] + self._span / 100:
            own = {"steps": steps, "rewarded": was_rewarded, "is_better": is_better}
            window.append(record | own)
            self._was_rewarded = False
        while len(window) > 1 and window[1]["steps"] <= steps - self._span:
            window.popleft()

    def _is_better(self) -> bool | None:
        """Than at the start, by more than chance. None if the start is not known."""
        counters = self._counters
        later = min(counters.episodes // 2, counters.episodes - self._first_episodes)
        now, bar = counters.recent_returns[::-1][:later], counters.return_to_beat
        if not self._knows_start and bar is None:
            return None
        if bar is None or not now:  # too few episodes have ended
            now, bar = self._signal.last_rates, _upper_bound(self._signal.first_rates)
        return statistics.fmean(now) - 2 * standard_error(now) > bar + 1e-6 * abs(bar)

    def _about_rewards(self, is_long: bool) -> _Finding | None:
        """A task of costs has no reward left once it is solved, but then no episode did better."""
        counters, first, last = self._counters, self._window[0], self._window[-1]
        returns, best = counters.recent_returns, counters.best_episode_return
        is_silent = is_long and not any(each["rewarded"] for each in self._window)
        if not counters.has_seen_reward:
            unseen = "No reward has been seen yet"
        elif is_silent and returns and best is not None and returns[-1] < best:
            unseen = f"No reward has been seen in the last {self._span:,} steps"
        else:
            return None
        unseen += " beyond the cost of acting" * self._signal.has_cost_of_acting
        if "bonus_scaled" not in last and self._names(r"Agent\.bonus$"):
            text = f"{unseen}, and nothing rewards exploring."
            return _Finding("no_reward", text, "{} = @RndBonus()", r"Agent\.bonus$")
        if "coverage" not in last:
            return _Finding("no_reward", f"{unseen}.", "a higher {}", _BUDGET)
        if last["coverage"] > 1.01 * first["coverage"]:
            text = f"{unseen}, but new states are still being found."
            return _Finding("no_reward", text, "a higher {}", _BUDGET)
        text = f"{unseen}, and no new states are being found."
        if self._settings.get("RndBonus.new_parts") == "False":
            return _Finding("no_reward", text, "{} = True", r"Bonus\.new_parts$")
        is_continuous = any(part.dtype.is_floating for part in self._action_parts)
        pattern = r"\.action_repeat$" if is_continuous else r"Bonus\.breadth$"
        return _Finding("no_reward", text, "a higher {}", pattern)

    def _about_learning(self) -> _Finding | None:
        """The first cause that applies, since each also brings about the signs of later ones."""
        is_often_rewarded, kl = self._median("rewarded") == 1, self._highest_kl
        norm = tf.linalg.global_norm(self._weights)
        is_frozen = abs(norm - self._first_norm) < 1e-6 * norm if kl is None else kl < 1e-5
        if kl is not None and kl > 1:
            text = f"{_STUCK} single updates have upset the policy."
            return _Finding("steps_too_large", text, "a lower {}", _STEP_SIZE)
        if self._median("entropy") < self._least_entropy():
            text = f"{_STUCK} the policy has hardly varied its actions."
            return _Finding("entropy_collapsed", text, "a higher {}", r"\.entropy_coefficient$")
        if is_frozen or self._median("kl") < 1e-6:
            text = f"{_STUCK} the updates have not moved the policy."
            return _Finding("policy_still", text, "a higher {}", _STEP_SIZE)
        if is_often_rewarded and self._median("bonus_share") > 0.9:
            text = f"{_STUCK} the bonus has drowned the reward."
            return _Finding("bonus_drowns_reward", text, "a lower {}", r"Bonus\w*\.coefficient$")
        if self._median("bonus_scaled") < 1e-4:
            text = f"{_STUCK} the bonus has been next to nothing."
            return _Finding("bonus_faded", text, "{} = 40000", r"Bonus\.scale_memory$")
        has_memory = "True" in map(self._settings.get, self._names(_MEMORY))
        is_blind = is_often_rewarded and self._median("explained_variance_extrinsic") < 0.02
        if is_blind and not (has_memory or self._was_better):
            text = f"{_STUCK} the critic cannot predict it from the observations."
            return _Finding("critic_explains_nothing", text, "{} = True", _MEMORY)
        return None

    def _about_the_rest(self) -> _Finding:
        if self._was_better:
            text = "The return rose, and has fallen back to where it started."
            return _Finding("relapsed", text, "a lower {}", _STEP_SIZE)
        text = f"{_STUCK} no metric shows a fault."
        return _Finding("no_progress", text, "a higher {}", _BUDGET)

    def _least_entropy(self) -> float:
        """Another choice in 300, or a twentieth of the first standard deviation."""
        sizes = [(part.shape.num_elements(), part.dtype.is_floating) for part in self._action_parts]
        if amounts := sum(size for size, is_amount in sizes if is_amount):
            return (self._first_entropy or 0.0) - 3 * amounts
        return 0.02 * sum(size for size, _ in sizes)

    def _median(self, name: str) -> Any:
        """NaN, which passes no comparison, for what the run does not log."""
        values = [record[name] for record in self._window if record.get(name) is not None]
        return statistics.median(values) if values else float("nan")

    def _names(self, pattern: str) -> list[str]:
        return [name for name in self._settings if re.search(pattern, name)]


def _upper_bound(samples: Sequence[float]) -> float:
    """The most that their mean could be by chance."""
    return statistics.fmean(samples) + 2 * standard_error(samples)
