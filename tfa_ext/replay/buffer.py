"""A prioritised replay buffer of fixed size."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import gin
import numpy as np
from tf_agents.specs import tensor_spec
from tf_agents.trajectories.time_step import StepType
from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext import errors
from tfa_ext.replay.discounting import discounted_sum
from tfa_ext.replay.ring import Columns, Ring
from tfa_ext.replay.sum_tree import SumTree
from tfa_ext.state import ArrayState, State
from tfa_ext.supervision.memory.usage import require_memory

CAPACITY = "ReplayBuffer.capacity"
_LEAST_ERROR = 1e-6
_STEPS_AT_ONCE = 2**16  # in work on the whole buffer, whose temporaries are in no memory plan


class Draw(NamedTuple):
    """Sampled steps. Each field is `[batches, batch size]`."""

    keys: np.ndarray
    weights: np.ndarray  # importance weights; the largest of each batch is 1
    ages: np.ndarray  # steps that were added since, over all environments


@gin.configurable(module="tfa_ext", denylist=["data_spec", "horizon"])
class ReplayBuffer:
    """Keeps the newest steps of each environment, and each stacked frame only once.

    Args:
        data_spec: The agent's `collect_data_spec`.
        horizon: The steps that a transition or a sequence spans. A step is not drawn until so many
            have followed it.
        capacity: Steps kept, over all environments. An episode's last observation takes one too.
        priority_exponent: α. A step is drawn in proportion to its error to this power.
        importance_exponent: β at the start. It rises to 1 at the end of the budget.
    """

    def __init__(
        self,
        data_spec: Trajectory,
        horizon: int = 1,
        *,
        capacity: int = 100_000,
        priority_exponent: float = 0.5,
        importance_exponent: float = 0.4,
    ) -> None:
        self.horizon = errors.check_int("horizon", horizon)
        self.capacity = errors.check_int(CAPACITY, capacity)
        self._alpha = errors.check_float("ReplayBuffer.priority_exponent", priority_exponent, 0, 1)
        self._beta = errors.check_float(
            "ReplayBuffer.importance_exponent", importance_exponent, 0, 1
        )
        self.ring = Ring(tensor_spec.from_spec(data_spec))
        # The column of the newest observation. Its action and outcome come with the next rollout.
        self._head = np.zeros((), np.int64)
        self._earliest = 0  # the first column that was ever here
        self._gaps: Sequence[range] = ()  # columns whose files were lost
        self._largest = 1.0

    def add(self, rollout: Trajectory) -> None:
        """Takes a `[B, T + 1]` trajectory. The first call allocates the buffer.

        Its first column must repeat the last one of the previous call, or else begin an episode in
        every environment. The episodes that were under way then count as cut off by a time limit.
        """
        self.add_columns(self.ring.columns_of(rollout))

    def __len__(self) -> int:
        """The steps that can be drawn."""
        return int(np.count_nonzero(self._tree.leaves)) if self.ring.length else 0

    def sample(
        self, batch_size: int, rng: np.random.Generator, progress: float = 0.0, batches: int = 1
    ) -> Draw:
        """Draws one step from each equal slice of the total priority, in a random order."""
        if not self.can_sample:
            raise errors.TrainingError(
                f"The buffer has no step that {self.horizon} more have followed. Add more first."
            )
        slices = rng.permuted(np.tile(np.arange(batch_size), (batches, 1)), axis=1)
        masses = (slices + rng.random(slices.shape)) * (self._tree.total / batch_size)
        slots = self._tree.find(masses.ravel()).reshape(slices.shape)
        priorities = self._tree.leaves[slots]
        beta = self._beta + (1.0 - self._beta) * progress
        weights = (priorities.min(1, keepdims=True) / priorities) ** beta
        count = self.ring.num_envs
        keys = self.oldest * count + self.ring.slots(slots - self.oldest * count)
        return Draw(keys, weights.astype(np.float32), (self.head - keys // count) * count)

    def transitions(
        self,
        keys: np.ndarray,
        gamma: float,
        transform: Callable[[np.ndarray], np.ndarray] = np.asarray,
        packed: bool = False,
    ) -> Trajectory:
        """Returns `[N, 2]`: each of `keys`, and the step up to `horizon` later in its episode.

        The first column's `reward` is the discounted sum of the transformed rewards between them,
        and γ times its `discount` is the weight of the second column's value.
        """
        window = self._window(keys)[:, :-1]
        is_real_step = self.ring.get("step_type", window) != StepType.LAST
        rewards = transform(self.ring.get("reward", window)) + self._bonus[self.ring.slots(window)]
        steps = is_real_step.sum(1)
        gammas = np.where(np.arange(self.horizon) < steps[:, None] - 1, gamma, 1.0)
        carries = np.where(is_real_step, gammas * self.ring.get("discount", window), 1.0)
        ends = np.stack([window[:, 0], window[:, 0] + steps * self.ring.num_envs], 1)
        pair = self.ring.trajectory(ends, packed)
        pair.reward[:, 0], pair.discount[:, 0] = discounted_sum(
            (rewards * is_real_step).T, carries.T
        )
        pair.next_step_type[:, 0] = pair.step_type[:, 1]
        return pair

    def sequences(
        self,
        keys: np.ndarray,
        transform: Callable[[np.ndarray], np.ndarray] = np.asarray,
        packed: bool = False,
    ) -> Trajectory:
        """Returns `[N, horizon + 1]` steps, with transformed rewards plus any bonus.

        Past an episode's end, its last observation repeats.
        """
        window = self._window(keys)
        steps = self.ring.trajectory(window, packed)
        steps.reward[:] = transform(steps.reward)
        steps.reward[:, :-1] += self._bonus[self.ring.slots(window[:, :-1])]
        return steps

    def update_priorities(self, keys: np.ndarray, errors: np.ndarray) -> None:
        """Passes over steps that have been overwritten, and errors that are not finite."""
        keys, sizes = np.ravel(keys), np.abs(np.ravel(errors).astype(np.float64))
        is_kept = (keys >= self.first * self.ring.num_envs) & np.isfinite(sizes)
        priorities = (sizes[is_kept] + _LEAST_ERROR) ** self._alpha
        self._tree.set(self.ring.slots(keys[is_kept]), priorities)
        self._largest = priorities.max(initial=self._largest)

    # The rest is between the buffer and a run.

    @property
    def head(self) -> int:
        return int(self._head)

    @property
    def oldest(self) -> int:
        return max(self._earliest, self.head + 1 - self.ring.length)

    @property
    def first(self) -> int:
        """The oldest column whose stacks are whole."""
        return self.oldest + (self.ring.depth - 1 if self.oldest else 0)

    @property
    def num_steps(self) -> int:
        """The steps that it holds, whether or not they can be drawn."""
        lost = sum(len(range(max(gap.start, self.oldest), gap.stop)) for gap in self._gaps)
        return (self.head - self.oldest - lost) * self.ring.num_envs

    @property
    def can_sample(self) -> bool:
        return bool(self.ring.length) and self._tree.total > 0

    @property
    def nbytes(self) -> int:
        return self.capacity * (self.ring.step_bytes + 4) + SumTree.bytes_for(self.capacity)

    def check_rollout_shape(self, num_envs: int, length: int) -> None:
        least = 2 * num_envs * (length + self.horizon + self.ring.depth)
        if self.capacity < least:
            wanted = f"at least {least}, for rollouts of {num_envs} x {length}"
            raise errors.refuse(CAPACITY, self.capacity, wanted)

    def allocate(self, num_envs: int) -> None:
        self.ring.allocate(num_envs, self.capacity // num_envs)
        self._tree = SumTree(self.capacity)
        self._bonus = np.zeros(self.capacity, np.float32)

    def add_columns(self, columns: Columns) -> int:
        """Returns the column where they start."""
        step_type = columns["step_type_0"]
        self.check_rollout_shape(step_type.shape[1], len(step_type) - 1)
        if not self.ring.length:
            require_memory(self.nbytes, "The replay buffer", f"Lower {CAPACITY}.", CAPACITY)
            self.allocate(step_type.shape[1])
        before = self.head
        start = before + self._cut_off_episodes(step_type[0])
        self.ring.write(start, columns)
        self._head[()] = start + len(step_type) - 1
        written = self.ring.slots(self.ring.keys(before, self.head + 1))
        self._bonus[written] = 0.0
        broken = self.ring.slots(self.ring.keys(self.oldest, min(self.first, self.head)))
        self._tree.set(np.concatenate([written, broken]).ravel(), 0.0)
        self._admit(before + 1 - self.horizon, self.head)
        return start

    def set_bonus(self, keys: np.ndarray, values: np.ndarray) -> None:
        """`transitions` adds these to the rewards of the steps `keys`."""
        slots = self.ring.slots(keys)
        was_lost = np.isnan(self._bonus[slots]).any()
        self._bonus[slots] = values
        if was_lost:
            columns = keys // self.ring.num_envs
            self._admit(columns.min() + 1 - self.horizon, columns.max() + 1)

    def state_variables(self) -> State:
        """A checkpoint holds only this. The steps and the `index` have files of their own."""
        return {"head": ArrayState(lambda: self._head)}

    def index(self) -> dict[str, np.ndarray]:
        """What changes after a step was added, oldest first."""
        slots = self.ring.slots(self.ring.keys(self.oldest, self.head + 1))
        own = {"priorities": self._tree.leaves[slots], "bonus": self._bonus[slots]}
        return own | {"largest": np.array(self._largest)}

    def reopen(
        self,
        earliest: int,
        head: int,
        gaps: Sequence[range],
        index: Mapping[str, np.ndarray],
        has_bonus: bool,
    ) -> None:
        """Goes on from the columns that were written into `ring`, up to `head`.

        Args:
            earliest: The first of them.
            head: The last.
            gaps: Runs of columns whose steps are lost. The first of each has its observation.
            index: It must reach back to `earliest`. If it is empty, all steps count as new.
            has_bonus: Whether steps have one. If `index` is lost, a step is then not drawn until
                `set_bonus` has given it its bonus again.
        """
        self._earliest, self._head[()], self._gaps = earliest, head, gaps
        self._largest = float(index["largest"]) if index else 1.0
        for gap in gaps:
            self._bridge(gap)
        pieces = list(self._pieces(self.oldest, head + 1))
        offset = head + 1 - len(index["bonus"]) if index else 0
        # From the newest, since a step can be drawn only if those after it have their bonus.
        for start, stop in reversed(pieces):
            slots, rows = (
                self.ring.slots(self.ring.keys(start, stop)),
                slice(start - offset, stop - offset),
            )
            self._bonus[slots] = index["bonus"][rows] if index else np.nan if has_bonus else 0.0
            self._admit(start, stop)
            if index:
                known = index["priorities"][rows]
                is_known = (known > 0) & (self._tree.leaves[slots] > 0)
                self._tree.set(slots[is_known], known[is_known])

    def _pieces(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        size = max(1, _STEPS_AT_ONCE // self.ring.num_envs)
        return ((first, min(first + size, stop)) for first in range(start, stop, size))

    def _bridge(self, gap: range) -> None:
        """Cuts the episodes off at a gap, and keeps steps that reach into it from being drawn."""
        ring = self.ring
        last = ring.read(gap.start, gap.start + 1)  # repeated, so that a bonus can score the gap
        last["step_type_0"][:] = StepType.LAST
        for start, stop in self._pieces(gap.start, gap.stop + (gap.stop == self.head)):
            shapes = {name: (stop - start, *x.shape[1:]) for name, x in last.items()}
            ring.write(start, {name: np.broadcast_to(x, shapes[name]) for name, x in last.items()})
        # Until an episode begins, the stacks after the gap lack some of their frames.
        keys = ring.keys(gap.stop, min(gap.stop + ring.depth - 1, self.head + 1))
        if keys.size:
            step_type = ring.get("step_type", keys)
            is_whole = np.logical_or.accumulate(step_type == StepType.FIRST)
            ring.write(gap.stop, {"step_type_0": np.where(is_whole, step_type, StepType.LAST)})

    def _admit(self, start: int, stop: int) -> None:
        """Lets the steps of these columns be drawn, as far as they have their horizon and bonus."""
        ring = self.ring
        keys = ring.keys(max(start, self.first), min(stop, self.head + 1 - self.horizon)).ravel()
        window = keys[:, None] + np.arange(self.horizon) * ring.num_envs
        is_ready = (
            (ring.get("step_type", keys) != StepType.LAST)
            & (self._tree.leaves[ring.slots(keys)] == 0)
            & ~np.isnan(self._bonus[ring.slots(window)]).any(1)
        )
        self._tree.set(ring.slots(keys[is_ready]), self._largest)

    def _cut_off_episodes(self, step_type: np.ndarray) -> bool:
        """If a rollout that starts so does not go on from the head, makes that column the last."""
        count, is_empty = self.ring.num_envs, self.head == self._earliest
        if len(step_type) != count:
            raise errors.ConfigError(
                f"This buffer holds {count} environments, and the rollout has {len(step_type)}."
            )
        known = self.ring.get("step_type", self.ring.keys(self.head, self.head + 1))[0]
        if not is_empty and (known == step_type).all():
            return False
        if (step_type != StepType.FIRST).any():
            raise errors.ConfigError(
                "A rollout must start with the last column of the one before, or with the first "
                "step of an episode in every environment."
            )
        if not is_empty:
            self.ring.write(self.head, {"step_type_0": np.full((1, count), StepType.LAST)})
        return not is_empty

    def _window(self, keys: np.ndarray) -> np.ndarray:
        """`[N, horizon + 1]`: the keys that follow each, held at the end of its episode."""
        offsets = np.arange(self.horizon + 1)
        window = np.reshape(keys, [-1, 1]) + offsets * self.ring.num_envs
        is_last = self.ring.get("step_type", window) == StepType.LAST
        is_last[:, -1] = True
        return np.take_along_axis(window, np.minimum(offsets, is_last.argmax(1)[:, None]), 1)
