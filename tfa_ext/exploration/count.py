"""The one count: of the episodes that have seen each feature, and of what each episode has seen."""

from typing import NamedTuple, Protocol

import numpy as np
import tensorflow as tf
from tf_agents.trajectories.time_step import StepType
from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext.acting.frames import pieces
from tfa_ext.compute.replicas import Replicas
from tfa_ext.exploration.episodes import Memories
from tfa_ext.state import ArrayState
from tfa_ext.supervision import phases

_SHARE_OF_A_WHOLE = 0.5
FEW_WHOLES = 256  # where a task has many more, one that is new to the run says little
_FULL = 8  # with a larger share of its bits set, a memory of hashes would take new features for old
_WORKING_BYTES = 64 * 2**20  # of the temporaries of one piece of a rollout


class Keys(Protocol):
    """Cuts each observation into `count` features, and numbers them."""

    count: int
    bits: int  # of an episode's memory, where a key is at its remainder
    shift: int  # the low bits of a key that the table of counts does without
    has_twins: bool  # whether one observation can have a key twice
    start_size: int  # how many numbers of an episode's first observation it needs later

    def keys(
        self, experience: Trajectory, stages: np.ndarray, starts: np.ndarray, learn: bool
    ) -> np.ndarray:
        """`[T + 1, B, count]` uint32, which differ among `stages`. It keeps `starts` up to date."""


class Rule(NamedTuple):
    power: float  # a feature that n episodes have seen weighs 1 / n to this power
    stages: int = 1  # each unusually high reward begins the next, which has counts of its own
    patience: int | None = None  # the steps with no new feature after which an episode forgets all


def fence_of(rewards: np.ndarray) -> float:
    """A reward above it is unusually high. It is Tukey's, so offsets and noise do not matter."""
    low, high = np.quantile(rewards, [0.25, 0.75])
    return float(high + 1.5 * (high - low))


class Count:
    """Weighs each step by the rarest feature of its observation that is new to the episode.

    With a table of `wholes`, the last key stands for the whole observation. A new combination of
    old features then has a weight too, which rewards the way back from a key.
    """

    def __init__(
        self,
        features: Keys,
        rule: Rule,
        counts: np.ndarray,
        replicas: Replicas,
        wholes: np.ndarray | None = None,
    ) -> None:
        self._features, self._rule, self._replicas = features, rule, replicas
        self._counts, self._wholes = counts.reshape(-1), wholes
        self.fence = np.zeros((), np.float32)  # a reward above it is unusually high
        self.longest = 0  # the most steps with a new feature in an episode, in the last rollout
        self.rewarded_share = 0.0  # of that rollout's transitions

    @property
    def coverage(self) -> int:
        """How many features the run has seen."""
        return int(np.count_nonzero(self._counts))

    def state_variables(self) -> ArrayState:
        return ArrayState(self.fence.view)

    def working_bytes(self, num_envs: int, length: int) -> int:
        each = 32 * self._features.count * (length + 1) + 2 * self._blank().nbytes
        return num_envs * each + 4 * self._counts.nbytes + _WORKING_BYTES

    def weigh(self, experience: Trajectory, memories: Memories, learn: bool) -> np.ndarray:
        """`[B, T]`. The whole rollout is counted first, so no row is favoured for coming first."""
        step_type, reward = np.asarray(experience.step_type).T, np.asarray(experience.reward).T
        memory = memories.of(step_type.shape[1], learn, self._blank)
        is_real_step = step_type[:-1] != StepType.LAST
        if learn and self._rule.stages > 1 and not self._counts.any():
            self._set_fence(reward[:-1], is_real_step)
        stages, restarts = self._stages(
            step_type, (reward[:-1] > self.fence) & is_real_step, memory
        )
        keys = self._features.keys(experience, stages, memory["start"], learn)
        steps, places = self._new_features(keys, step_type, restarts, memory)
        keys = keys.reshape(step_type.size, -1)
        new, weights = keys[steps, places] >> self._features.shift, np.zeros(len(keys), np.float32)
        is_part = places < self._features.count - (self._wholes is not None)
        if learn:
            self._add(self._counts, new[is_part])
        if self._wholes is not None:
            weights[steps[~is_part]] = self._weigh_wholes(
                self._wholes, keys, steps[~is_part], learn
            )
        np.maximum.at(weights, steps[is_part], self._rarity(self._counts[new[is_part]]))
        weights = weights.reshape(step_type.shape)[1:] * is_real_step
        if learn:
            self.rewarded_share = np.count_nonzero(weights) / max(1, is_real_step.sum())
        return weights.T

    def _blank(self) -> np.ndarray:
        tallies = [(name, np.int64) for name in ("stage", "marks", "finds", "idle")]
        start = ("start", np.float32, (self._features.start_size,))
        return np.zeros((), [*tallies, start, ("seen", np.uint8, (-(-self._features.bits // 8),))])

    def _set_fence(self, reward: np.ndarray, is_real_step: np.ndarray) -> None:
        joined = self._replicas.join_arrays({"reward": reward, "is_real": is_real_step})
        if joined["is_real"].any():
            self.fence[()] = fence_of(joined["reward"][joined["is_real"]])

    def _stages(
        self, step_type: np.ndarray, is_high: np.ndarray, memory: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """`[T + 1, B]`: each observation's stage, and whether it is the first of that."""
        is_first = step_type == StepType.FIRST
        total = np.cumsum([memory["stage"], *is_high], 0)
        stages = total - np.maximum.accumulate(total * is_first)
        stages = np.minimum(stages, self._rule.stages - 1)
        restarts = is_first | (np.diff(stages, axis=0, prepend=stages[:1]) != 0)
        memory["stage"] = stages[-1]
        return stages.astype(np.uint32), restarts

    def _new_features(
        self, keys: np.ndarray, step_type: np.ndarray, restarts: np.ndarray, memory: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Marks the keys as seen. Returns the step, t × B + b, and the place of each new one."""
        features, patience = self._features, self._rule.patience
        marks, finds, idle = memory["marks"], memory["finds"], memory["idle"]
        # NumPy indexes one run of bytes faster than it does records. Each ends with its bits.
        seen = memory.view(np.uint8)
        offsets = memory.itemsize * np.arange(1, len(memory) + 1) - memory["seen"].shape[1]
        # The first column has been seen as the last of the rollout before, unless it is a start.
        is_seen = step_type == StepType.FIRST
        is_seen[-1] = False
        is_seen[1:] |= step_type[:-1] != StepType.LAST
        found, self.longest = [], 0
        for t, column in enumerate(keys):
            phases.poll()
            forgets = restarts[t]
            if patience:
                forgets = forgets | (idle > patience) | (marks > features.bits // _FULL)
            if forgets.any():
                self.longest = max(self.longest, finds.max())
                memory["seen"][forgets] = marks[forgets] = finds[forgets] = idle[forgets] = 0
            # A feature that the step before had too has been marked already.
            is_open = column != keys[t - 1] if t > 1 else np.ones(column.shape, bool)
            is_open[forgets], is_open[~is_seen[t]] = True, False
            flat = np.flatnonzero(is_open)
            rows, bits = flat // features.count, column.ravel()[flat] % features.bits
            where, masks = offsets[rows] + (bits >> 3), np.uint8(1) << (bits & 7).astype(np.uint8)
            is_new = np.flatnonzero(seen[where] & masks == 0)
            if features.has_twins:
                is_new = is_new[np.unique((8 * where + bits % 8)[is_new], return_index=True)[1]]
            np.bitwise_or.at(seen, where[is_new], masks[is_new])
            flat, rows = flat[is_new], rows[is_new]
            found.append(flat + t * column.size)
            marks += np.bincount(rows, minlength=len(marks))
            finds[rows] += 1
            idle += is_seen[t]
            idle[rows[flat % features.count < features.count - (self._wholes is not None)]] = 0
        self.longest = max(self.longest, finds.max())
        return np.divmod(np.concatenate(found), features.count)

    def _weigh_wholes(
        self, table: np.ndarray, keys: np.ndarray, steps: np.ndarray, learn: bool
    ) -> np.ndarray:
        shift = self._features.shift
        wholes = (keys[steps, -1] >> shift) % len(table)
        if learn:
            self._add(table, wholes)
        counts = np.maximum(table[wholes], 1) * (1 + np.count_nonzero(table) / FEW_WHOLES)
        for piece in pieces(len(steps), keys.shape[1]):
            commonest = self._counts.take(keys[steps[piece], :-1] >> shift).max(1)
            counts[piece] = np.minimum(counts[piece], commonest)
        return _SHARE_OF_A_WHOLE * self._rarity(counts)

    def _rarity(self, counts: np.ndarray) -> np.ndarray:
        return 1 / np.maximum(counts, 1).astype(np.float32) ** self._rule.power

    def _add(self, table: np.ndarray, keys: np.ndarray) -> None:
        if self._replicas.num_workers == 1:
            np.add.at(table, keys, table.dtype.type(1))
        else:
            seen = tf.constant(np.bincount(keys, minlength=len(table)), tf.int32)
            table += np.asarray(self._replicas.sum_over_workers(seen), table.dtype)
