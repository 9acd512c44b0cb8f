"""Starts episodes along a route, most often where the policy is about to succeed."""

import itertools
from typing import Any

import numpy as np

from tfa_ext.environments import source
from tfa_ext.environments.simulator import Simulator
from tfa_ext.saved_states.subgoals import PROGRESS, Subgoals

SPACING = 4  # steps between two starts, at the least
_LEAST_STRETCH = 12  # steps from a start to its goal
_SLACK, _EXTRA_STEPS = 1.3, 30  # an episode's time, from the route's
_RATE = 0.15  # of the running means
_LEAD = 8  # starts before a fall in success that share its weight
_EVEN = 0.25  # the share of the steps that are spread evenly over the starts
_FROM_RESET = 0.7  # the share of the rows that begin with a reset, once every start succeeds
_BEYOND = 256  # steps past the route's end
_COMPLETION_RATE = 0.02  # so low that a run of luck does not pass for mastery
_LOOK_EVERY = 4  # steps, for the room that an episode is in. At each, a run is a sixth slower
VARIANTS = 4  # states at each start: the route's own, and those of successful episodes


class Curriculum:
    """A route's starts. The goal of each is the route's next subgoal, or its end.

    Attributes:
        times: The step of the route at which each start is.
        success: A running mean, for each, of whether an episode from there reached its goal.
        completion: A running mean of whether an episode from a reset reached the last subgoal.
    """

    def __init__(
        self, times: np.ndarray, saved: list[Any], subgoals: Subgoals, terminates: bool
    ) -> None:
        """`saved` has a state and its frames for each of the `times`."""
        self.times, self.success, self.completion = times, np.zeros(len(times)), 0.0
        self._saved = [[x] * VARIANTS for x in zip(saved, subgoals.along[times], strict=True)]
        self.subgoals, self.terminates = subgoals, terminates
        self._furthest = np.maximum.accumulate(subgoals.along["reached"])
        high = np.flatnonzero(np.diff(self._furthest)) + 1
        ends = np.append(high, len(self._furthest) - 1)
        self._goals = ends[np.minimum(np.searchsorted(high, times + _LEAST_STRETCH), len(high))]
        self._is_last = np.append(np.diff(self._goals) != 0, True)
        self._stretch = np.cumsum([0, *self._is_last[:-1]])
        self._chances = np.ones(len(times))
        self.reweigh()

    @property
    def is_mastered(self) -> bool:
        """Not by `success`: a policy that passes each stretch 4 times in 5 seldom passes all."""
        return self.completion > 0.5

    def reweigh(self) -> None:
        """Favours the starts just before the places where success falls, and earlier stretches."""
        apart = 2 * self._stretch  # so that one fit serves them all
        lifted = self.success + apart
        above, below = np.maximum.accumulate(lifted), np.minimum.accumulate(lifted[::-1])[::-1]
        fitted = (above + below) / 2 - apart  # it never falls on the way to a goal
        falls = np.where(self._is_last, 1, np.roll(fitted, -1)) - fitted
        failing = np.bincount(self._stretch, falls)
        falls /= 1 + (np.cumsum(failing) - failing)[self._stretch]
        weights = np.convolve(falls, np.ones(_LEAD))[_LEAD - 1 :] + 1e-9
        even = 1 / (_EXTRA_STEPS + self._goals - self.times)  # in steps, and not in episodes
        self._chances = np.cumsum((1 - _EVEN) * weights / weights.sum() + _EVEN * even / even.sum())

    def draw(self, rng: np.random.Generator) -> int:
        return min(int(np.searchsorted(self._chances, rng.random())), len(self.times) - 1)

    def state(self, start: int, rng: np.random.Generator) -> Any:
        """What was saved there, and the progress of the episode that it was saved in."""
        return self._saved[start][rng.integers(VARIANTS)]

    def vary(self, start: int, saved: Any, rng: np.random.Generator) -> None:
        """Keeps the policy from learning one state by heart, such as an enemy's place in it."""
        self._saved[start][rng.integers(1, VARIANTS)] = saved

    def before_goal(self, start: int, steps: float) -> int:
        """The start that is as many `steps` before this one's goal, or the first with that goal."""
        goal = self._goals[start]
        first, last = np.searchsorted(self._goals, [goal, goal + 1]) - [0, 1]
        return int(np.clip(np.searchsorted(self.times, goal - steps), first, last))

    def steps_to_goal(self, start: int) -> int:
        return self._goals[start] - self.times[start]

    def task(self, start: int) -> tuple[float, float]:
        """The subgoal that an episode must reach from there, and the steps that it has.

        If the route reaches no more, that is infinite, and the episode must end as it does.
        """
        time, goal = self.times[start], self._goals[start]
        subgoal = self._furthest[goal] if self._furthest[goal] > self._furthest[time] else np.inf
        return subgoal, _EXTRA_STEPS + _SLACK * (goal - time)

    def first_at(self, subgoal: int) -> int:
        """The first start at which the route has reached it, or -1."""
        found = int(np.searchsorted(self._furthest[self.times], subgoal))
        return found if found < len(self.times) else -1

    def record(self, start: int, has_succeeded: bool) -> None:
        self.success[start] += _RATE * (has_succeeded - self.success[start])

    def record_completion(self, reached: int) -> None:
        self.completion += _COMPLETION_RATE * (int(reached >= self._furthest[-1]) - self.completion)


class RouteStarts:
    """A `Source`. Once it follows a route, only its first `num_whole` rows play whole episodes.

    The others start on the route, and end at a discount of 0 or when their time is up. The first
    start is a real reset, from which an episode goes on for as long as it keeps to the time. More
    rows begin there as the route is learnt, so that the policy meets the states that it leads to.
    """

    def __init__(self, simulator: Simulator, count: int, num_whole: int, seed: int) -> None:
        self._simulator, self.layout = simulator, simulator.layout
        self.num_whole, self._rng = num_whole, np.random.default_rng(seed)
        self._curriculum: Curriculum | None = None
        self._rows = np.arange(count) >= num_whole
        self._start = np.full(count, -1)  # that of the present stretch
        self._is_recorded, self._was_last, self._is_from_reset = np.zeros((3, count), bool)
        self._goal, self._time_left, self._until_kept = np.zeros((3, count))
        self._progress = np.zeros(count, PROGRESS)
        self._until_look = itertools.cycle(range(_LOOK_EVERY))
        self._kept: dict[int, Any] = {}  # a state from each row's present attempt
        self.target: np.ndarray | None = None

    @property
    def is_following(self) -> bool:
        return self._curriculum is not None

    def follow(self, curriculum: Curriculum) -> None:
        """Episodes on an earlier route end with their next step."""
        self._curriculum, self._time_left[:], self._is_recorded[:] = curriculum, 0, False
        self._start[~self._was_last], self._goal[:] = -1, np.inf  # the others hold their next start
        self._progress[:] = 0

    def reset(self) -> source.Steps:
        steps = self._simulator.reset()
        if self._curriculum is not None:
            self._start[:], self._was_last[:] = 0, False
            self._start_episodes(self._curriculum, self._rows, steps)
        return steps

    def send(self, actions: np.ndarray) -> None:
        if hasattr(self._simulator, "target"):
            self._simulator.target = self.target
        self._simulator.send(actions)

    def recv(self) -> source.Steps:
        steps, curriculum = self._simulator.recv(), self._curriculum
        if curriculum is None:
            return steps
        is_playing = self._rows & ~self._was_last
        rooms = None if next(self._until_look) else curriculum.subgoals.finder(steps.frames)
        shaped = curriculum.subgoals.advance(self._progress, steps.reward, rooms)
        has_reached = self._progress["reached"] >= self._goal
        self._time_left -= 1
        self._until_kept -= 1
        is_over = (steps.step_type == source.LAST) | (steps.discount == 0)
        for row in np.flatnonzero(is_playing & ~is_over & (self._until_kept == 0)):
            saved = self._simulator.save(row), [x[row].copy() for x in steps.frames]
            self._kept[row] = saved, self._progress[row].copy()
        for row in np.flatnonzero(is_playing & (is_over | (self._time_left <= 0) | has_reached)):
            is_late = (
                self._time_left[row] <= 0 and not has_reached[row] and self._goal[row] < np.inf
            )
            if is_late and steps.reward[row] == 0 == curriculum.subgoals.rewards.usual:
                steps.discount[row] = 0  # or standing still would seem as good as going on
            if self._is_done(curriculum, row, is_over[row], steps):
                steps.step_type[row] = source.LAST
                self._choose_start(curriculum, row)
        steps.reward[is_playing] += shaped[is_playing]
        self._start_episodes(curriculum, self._rows & self._was_last, steps)
        self._was_last = steps.step_type == source.LAST
        return steps

    def close(self) -> None:
        self._simulator.close()

    def _is_done(
        self, curriculum: Curriculum, row: int, is_over: bool, steps: source.Steps
    ) -> bool:
        """One from a reset goes on: to the next goal, or after a lost life to the same."""
        start, reached = self._start[row], self._progress["reached"][row]
        is_alike = np.isinf(self._goal[row]) and (steps.discount[row] == 0) == curriculum.terminates
        has_succeeded = start >= 0 and (reached >= self._goal[row] or is_alike)
        if self._is_recorded[row]:
            curriculum.record(start, has_succeeded)
        if has_succeeded and row in self._kept:
            place = curriculum.before_goal(start, -self._until_kept[row])
            curriculum.vary(place, self._kept[row], self._rng)
        can_go_on = self._is_from_reset[row] and (has_succeeded or (is_over and start >= 0))
        if steps.step_type[row] == source.LAST or not can_go_on:
            if self._is_from_reset[row]:
                curriculum.record_completion(reached)
            return True
        start = -1 if is_alike else curriculum.first_at(reached)
        self._begin(curriculum, row, start, is_recorded=False)
        return False

    def _begin(self, curriculum: Curriculum, row: int, start: int, is_recorded: bool) -> None:
        self._start[row], self._is_recorded[row] = start, is_recorded
        self._kept.pop(row, None)
        if start < 0:  # past the route's end, where a policy may earn more than the search did
            self._goal[row], self._time_left[row], self._until_kept[row] = np.inf, _BEYOND, 0
            return
        self._goal[row], self._time_left[row] = curriculum.task(start)
        self._until_kept[row] = 1 + self._rng.integers(curriculum.steps_to_goal(start))

    def _choose_start(self, curriculum: Curriculum, row: int) -> None:
        place = (row - self.num_whole + self._rng.random()) / np.count_nonzero(self._rows)
        is_reset = place < _FROM_RESET * curriculum.success.mean()
        self._start[row] = 0 if is_reset else curriculum.draw(self._rng)
        if self._start[row] == 0:
            self._simulator.restart(row, int(self._rng.integers(2**31)))

    def _start_episodes(
        self, curriculum: Curriculum, rows: np.ndarray, steps: source.Steps
    ) -> None:
        for row in np.flatnonzero(rows):
            self._is_from_reset[row], self._progress[row] = self._start[row] == 0, 0
            start = min(self._start[row], len(curriculum.times) - 1)  # a new route can be shorter
            self._begin(curriculum, row, start, is_recorded=True)
            if not self._is_from_reset[row]:
                (state, frames), self._progress[row] = curriculum.state(start, self._rng)
                self._simulator.load(row, state, int(self._rng.integers(2**31)))
                steps.step_type[row], steps.reward[row], steps.discount[row] = source.FIRST, 0, 1
                for leaf, frame in zip(steps.frames, frames, strict=True):
                    leaf[row] = frame
