"""The `Algorithm` of the agents that learn from a replay buffer, at a fixed ratio of updates."""

import collections
import math
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext import console, errors, state
from tfa_ext.agents.algorithm import Chunking, MemoryItem, RolloutShape
from tfa_ext.agents.algorithm_base import MIB, AlgorithmBase
from tfa_ext.agents.dqn import DqnAgent
from tfa_ext.agents.efficientzero import EfficientZeroAgent
from tfa_ext.compute.executor import fetched
from tfa_ext.learning.replay_steps import Batches
from tfa_ext.learning.replayed_bonus import ReplayedBonus
from tfa_ext.replay.buffer import CAPACITY, ReplayBuffer

# Small updates are made several in a call, from batches that were drawn with the same priorities.
_MOST_AT_ONCE = 32
_BYTES_AT_ONCE = MIB
_WORK_AT_ONCE = 5e9  # weights × passes
# These allowances come from measured runs. benchmarks/memory_plan.py checks them.
_FILE_BYTES = 64 * MIB  # a file of the buffer, as it is written or read
_INDEX_BYTES_PER_STEP = 32  # the priorities, as they are saved
_COPIES_OF_A_BATCH = 3


class OffPolicy(AlgorithmBase):
    """Every worker keeps the steps of all of them, and trains on its share of each batch."""

    agent: DqnAgent | EfficientZeroAgent
    replay: ReplayBuffer
    _settings: Any

    def __init__(self, agent: DqnAgent | EfficientZeroAgent) -> None:
        super().__init__(agent)
        self._settings = agent.model.settings
        self.warm_up_steps = max(self.warm_up_steps, self._settings.warm_up_steps)
        self.replay = ReplayBuffer(agent.collect_data_spec, agent.train_sequence_length - 1)
        self._replicas = replicas = agent.executor.replicas
        if self._settings.batch_size % replicas.num_workers:
            wanted = f"a multiple of the {replicas.num_workers} workers, which share a batch"
            raise errors.refuse(f"{agent.name}.batch_size", self._settings.batch_size, wanted)
        self._owed = np.zeros(())  # the fraction of an update that the steps so far have earned
        self._replayed = None
        if self.bonus:
            self._replayed = ReplayedBonus(self.bonus, self.replay, self._settings.bonus_refresh)

    def memory(self, shape: RolloutShape, chunking: Chunking) -> list[MemoryItem]:
        agent, replay, replicas = self.agent, self.replay, self._replicas
        chunk = min(
            chunking.size * replicas.num_local, self._settings.batch_size // replicas.num_workers
        )
        rollout = replicas.num_workers * shape.num_envs * (shape.length + 1)
        in_transit = _COPIES_OF_A_BATCH * (
            max(self._batch_bytes, _BYTES_AT_ONCE) + rollout * replay.ring.step_bytes
        )
        kept = replay.nbytes + _INDEX_BYTES_PER_STEP * replay.capacity
        items = [
            MemoryItem("runtime", self._compiler_bytes(chunking.has_room) + agent.graph_bytes),
            MemoryItem("rollout", in_transit + min(_FILE_BYTES, replay.nbytes)),
            MemoryItem("replay buffer", kept, CAPACITY, units=replay.capacity),
            self._activations(chunk),
            self._weights(),
        ]
        if self._replayed:
            items.append(MemoryItem("bonus", self._replayed.memory(*shape), f"{agent.name}.bonus"))
            items.append(self._activations(chunking.size))
        return items

    def allocate(self, shape: RolloutShape, chunking: Chunking) -> None:
        agent, num_envs = self.agent, shape.num_envs * self._replicas.num_workers
        self.replay.check_rollout_shape(num_envs, shape.length)
        super().allocate(shape, chunking)
        self._per_rollout = self._settings.updates_per_step * num_envs * shape.length
        work = self._settings.batch_size * agent.columns * agent.work_per_sample
        limits = (
            _BYTES_AT_ONCE // self._batch_bytes,
            _WORK_AT_ONCE // work,
            self._settings.target_period,
        )
        self._at_once = max(1, int(min(_MOST_AT_ONCE, math.ceil(self._per_rollout), *limits)))

    def warm_up(self, rollout: Trajectory) -> None:
        super().warm_up(rollout)
        self._store(rollout)

    def learn(self, rollout: Trajectory, progress: float, annealing: float) -> dict[str, float]:
        self.agent.model.observe(rollout)
        agent, metrics = self.agent, self._store(rollout)
        if self._replayed:
            metrics |= self._replayed.refresh(rollout.step_type.shape[1] - 1)
        metrics |= agent.follow_budget(progress, annealing)
        due, self._owed[()] = divmod(self._owed + self._per_rollout + 1e-9, 1.0)
        if due and self.replay.can_sample:
            metrics |= self._update(int(due), progress)
            agent.steps.check_range(metrics)
        return agent.conclude(metrics | {"replay_steps": self.replay.num_steps})

    def state_variables(self) -> state.State:
        owed = state.ArrayState(lambda: self._owed)
        own = state.nest_state(replay=self.replay, updates_owed=owed, bonus_sweep=self._replayed)
        return super().state_variables() | own

    def describe(self) -> str:
        settings, replay = self._settings, self.replay
        return (
            f"{super().describe()}\nIt makes {settings.updates_per_step:g} updates of "
            f"{settings.batch_size} samples for each step, from the last {replay.capacity:,} "
            f"steps ({console.format_bytes(replay.nbytes)})."
        )

    @property
    def _batch_bytes(self) -> int:
        ring = self.replay.ring
        return self._settings.batch_size * (self.agent.columns + 2 * ring.depth) * ring.step_bytes

    def _store(self, rollout: Trajectory) -> dict[str, float]:
        columns = self._replicas.join_arrays(self.replay.ring.columns_of(rollout))
        start = self.replay.add_columns(columns)
        return self._replayed.score_new(rollout, start) if self._replayed else {}

    def _update(self, due: int, progress: float) -> dict[str, float]:
        agent, replicas = self.agent, self._replicas
        rng, made = agent.steps.numpy_random(), int(agent.train_step_counter.numpy())
        totals: dict[str, float] = collections.defaultdict(float)
        remaining = due
        while remaining:
            count = min(
                remaining,
                self._at_once,
                self._settings.target_period - made % self._settings.target_period,
            )
            draw = self.replay.sample(self._settings.batch_size, rng, progress, self._at_once)
            keys, weights, ages = (
                x[:, replicas.worker_index :: replicas.num_workers].ravel() for x in draw
            )
            batches = Batches(weights, ages.astype(np.float32), np.int32(count))
            experience, batches = tf.nest.map_structure(
                tf.convert_to_tensor,
                (agent.read(self.replay, keys), batches),
                expand_composites=True,
            )
            sizes, metrics = self.executor.fused(
                agent.steps.run, experience, batches, self._at_once
            )
            self.replay.update_priorities(draw.keys[:count], sizes.numpy()[:count])
            for name, value in fetched(metrics).items():
                totals[name] += value * count / due
            made, remaining = made + count, remaining - count
        return totals
