"""Weighs each step by the rarest part of its observation that is new to the episode."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.trajectories.time_step import StepType
from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext import specs
from tfa_ext.bonuses import episodic
from tfa_ext.bonuses.parts import Parts, salts, scramble
from tfa_ext.compute.replicas import Replicas
from tfa_ext.networks.encoder import without_mask
from tfa_ext.rollout.frames import column_of, gather_newest
from tfa_ext.state import ArrayState, State, nest_state
from tfa_ext.supervision import phases

_COUNTED_BITS, _REMEMBERED_BITS = 20, 18
_STAGES = 16
_MOST_MARKS = 2**_REMEMBERED_BITS // 8  # a fuller memory would take new parts for old
_MOST_IDLE_STEPS = 256  # or an episode with nothing new in reach would teach nothing until its end
_SHARE_OF_A_WHOLE = 0.5
_FEW_WHOLES = 256  # where a task has many more, one that is new to the run says little


class Rarity:
    """Counts the episodes that have seen each part, in a hash table of a fixed size.

    A positive reward begins a stage with counts of its own, so the way back with a key is new.
    """

    def __init__(self, leaves: Sequence[tf.TensorSpec], replicas: Replicas, power: float) -> None:
        self.parts, self._replicas, self._power = Parts(leaves), replicas, power
        self._depths = [specs.stack_depth(leaf) for leaf in leaves]
        self._channels = [
            leaf.shape[-1] // depth if depth > 1 else None
            for leaf, depth in zip(leaves, self._depths, strict=True)
        ]
        self.counts = np.zeros(2**_COUNTED_BITS, np.uint32)
        self.wholes = np.zeros(2**_REMEMBERED_BITS, np.uint32)

    @property
    def coverage(self) -> int:
        """How many parts the run has seen."""
        return int(np.count_nonzero(self.counts))

    def blank(self) -> np.ndarray:
        """An episode's memory. Its tally is the stage."""
        size = self.parts.coordinates.size if self.parts.coordinates else 0
        fields = ("marks", np.int64), ("idle", np.int64), ("first", np.float32, (size,))
        return episodic.blank(2**_REMEMBERED_BITS, *fields)

    def working_bytes(self, num_envs: int, length: int) -> int:
        each = 10 * self.parts.count * (length + 8) + 2 * self.blank().nbytes
        return num_envs * each + 4 * self.counts.nbytes

    def calibrate(self, experience: Trajectory) -> None:
        """Takes in random steps. Once anything is counted, the parts must stay as they are."""
        coordinates, step_type = self.parts.coordinates, np.asarray(experience.step_type)
        if coordinates is None or self.counts.any():
            return
        leaves, columns = _leaves(experience), step_type.shape[1]

        def values_of(row: int) -> np.ndarray:
            rows = tf.range(row * columns, (row + 1) * columns)
            picked = [gather_newest(leaves[i], rows, self._depths[i]) for i in self.parts.vectors]
            return np.hstack([np.reshape(x, (columns, -1)) for x in picked], dtype=np.float32)

        actions = [
            np.reshape(x, (*step_type.shape, -1)) for x in tf.nest.flatten(experience.action)
        ]
        action = np.concatenate(actions or [step_type[..., None] * 0], -1)[:, :-1]
        coordinates.take_in(values_of, action, step_type[:, :-1] != StepType.LAST, self._replicas)

    def weigh(self, experience: Trajectory, memory: np.ndarray, learn: bool) -> np.ndarray:
        """`[B, T]`. The whole rollout is counted first, so no row is favoured for coming first."""
        keys, is_new = self._walk(experience, memory, learn)
        parts, wholes = keys[..., :-1], keys[..., -1] % len(self.wholes)
        if learn:
            self._count(self.counts, parts[is_new[..., :-1]])
            self._count(self.wholes, wholes[is_new[..., -1]])
        variety = 1 + np.count_nonzero(self.wholes) / _FEW_WHOLES
        weights = self._rarity(np.maximum(self.wholes[wholes], 1) * variety)
        for row, weight in enumerate(weights):
            rarity = self._rarity(self.counts[parts[row]])
            whole = _SHARE_OF_A_WHOLE * is_new[row, :, -1] * np.maximum(weight, rarity.min(1))
            weight[:] = np.maximum((rarity * is_new[row, :, :-1]).max(1), whole)
        return weights[:, 1:] * (np.asarray(experience.step_type)[:, :-1] != StepType.LAST)

    def state_variables(self) -> State:
        tables = {
            "counts": ArrayState(lambda: self.counts),
            "wholes": ArrayState(lambda: self.wholes),
        }
        return nest_state(**tables, parts=self.parts)

    def _rarity(self, counts: np.ndarray) -> np.ndarray:
        return 1 / np.maximum(counts, 1).astype(np.float32) ** self._power

    def _count(self, table: np.ndarray, keys: np.ndarray) -> None:
        if self._replicas.num_workers == 1:
            np.add.at(table, keys, np.uint32(1))
        else:
            seen = tf.constant(np.bincount(keys, minlength=len(table)), tf.int32)
            table += np.asarray(self._replicas.sum_over_workers(seen), np.uint32)

    def _walk(
        self, experience: Trajectory, memory: np.ndarray, learn: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """`[B, T + 1, K + 1]`: the keys of the parts and then of the whole, and which were new."""
        step_type, reward = np.asarray(experience.step_type), np.asarray(experience.reward)
        keys = np.zeros((*step_type.shape, self.parts.count + 1), np.uint32)
        is_new = np.zeros(keys.shape, bool)
        is_first = step_type == StepType.FIRST
        # The first column has been seen as the last of the rollout before, unless it is a start.
        is_seen = is_first.copy()
        is_seen[:, 1:] = step_type[:, :-1] != StepType.LAST
        is_seen[:, :-1] |= is_first[:, :-1]
        leaves = list(zip(_leaves(experience), self._channels, strict=True))
        for t in range(step_type.shape[1]):
            phases.poll()
            frames = [column_of(leaf, t, channels) for leaf, channels in leaves]
            if t:
                _begin_stages(memory, (reward[:, t - 1] > 0) & (memory["tally"] < _STAGES - 1))
            if is_first[:, t].any():
                memory[is_first[:, t]] = self.blank()
                memory["first"][is_first[:, t]] = self.parts.values(frames)[is_first[:, t]]
            rows = is_seen[:, t].nonzero()[0]
            codes = self.parts.codes(frames, memory["first"], learn)
            hashes = _hashes(codes[rows], memory["tally"][rows])
            keys[rows, t] = hashes >> (32 - _COUNTED_BITS)
            is_new[rows, t] = marked = episodic.mark(memory, rows, hashes % 2**_REMEMBERED_BITS)
            memory["marks"][rows] += marked.sum(1)
            memory["idle"][rows] = (memory["idle"][rows] + 1) * ~marked[:, :-1].any(1)
            _forget(memory, (memory["marks"] > _MOST_MARKS) | (memory["idle"] > _MOST_IDLE_STEPS))
        return keys, is_new


def _hashes(codes: np.ndarray, stages: np.ndarray) -> np.ndarray:
    """Of each part in its stage, and then of the whole."""
    places, offsets = salts(codes.shape[1]), stages.astype(np.uint32) * np.uint32(0x9E3779B1)
    parts = scramble((codes + offsets[:, None]) * places + places)
    return np.hstack([parts, scramble(parts.sum(1, np.uint32, keepdims=True))])


def _begin_stages(memory: np.ndarray, rows: np.ndarray) -> None:
    memory["tally"] += rows
    _forget(memory, rows)


def _forget(memory: np.ndarray, rows: np.ndarray) -> None:
    if rows.any():
        memory["seen"][rows], memory["marks"][rows], memory["idle"][rows] = 0, 0, 0


def _leaves(experience: Trajectory) -> list[Any]:
    return tf.nest.flatten(without_mask(experience.observation))
