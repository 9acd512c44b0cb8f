"""The `Algorithm` of the agents that learn from a replay buffer, at a fixed ratio of updates."""

import collections
import math

import numpy as np
import tensorflow as tf
from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext import console, errors, state
from tfa_ext.agents.agent_algorithm import MIB, AgentAlgorithm
from tfa_ext.agents.algorithm import Chunking, MemoryItem, RolloutShape
from tfa_ext.agents.replay_agent import Batches, ReplayAgent
from tfa_ext.agents.replayed_bonus import ReplayedBonus
from tfa_ext.replay.buffer import CAPACITY, ReplayBuffer

# Small updates are made several in a call, from batches that were drawn with the same priorities.
_MOST_AT_ONCE = 32
_BYTES_AT_ONCE = MIB
_WORK_AT_ONCE = 5e9  # weights × passes
# These allowances come from measured runs. benchmarks/memory_plan.py checks them.
_FILE_BYTES = 64 * MIB  # a file of the buffer, as it is written or read
_INDEX_BYTES_PER_STEP = 32  # the priorities, as they are saved
_COPIES_OF_A_BATCH = 3


class OffPolicy(AgentAlgorithm):
    """Every worker keeps the steps of all of them, and trains on its share of each batch."""

    agent: ReplayAgent
    replay: ReplayBuffer

    def __init__(self, agent: ReplayAgent) -> None:
        super().__init__(agent)
        self.replay = ReplayBuffer(agent.collect_data_spec, agent.horizon)
        self._replicas = replicas = agent.executor.replicas
        if agent.batch_size % replicas.num_workers:
            wanted = f"a multiple of the {replicas.num_workers} workers, which share a batch"
            raise errors.refuse(f"{agent.name}.batch_size", agent.batch_size, wanted)
        self._owed = np.zeros(())  # the fraction of an update that the steps so far have earned
        self._replayed = ReplayedBonus(self.bonus, self.replay, replicas) if self.bonus else None

    def memory(self, shape: RolloutShape, chunking: Chunking) -> list[MemoryItem]:
        agent, replay, replicas = self.agent, self.replay, self._replicas
        chunk = min(chunking.size * replicas.num_local, agent.batch_size // replicas.num_workers)
        rollout = replicas.num_workers * shape.num_envs * (shape.length + 1)
        in_transit = _COPIES_OF_A_BATCH * (
            max(self._batch_bytes, _BYTES_AT_ONCE) + rollout * replay.ring.step_bytes
        )
        kept = replay.nbytes + _INDEX_BYTES_PER_STEP * replay.capacity
        items = [
            MemoryItem("runtime", self._compiler_bytes(chunking.allows_xla) + agent.graph_bytes),
            MemoryItem("rollout", in_transit + min(_FILE_BYTES, replay.nbytes)),
            MemoryItem("replay buffer", kept, CAPACITY, units=replay.capacity),
            MemoryItem("activations", self._activation_bytes(chunk), self.chunk_setting, True),
            self._weights_item(),
        ]
        if self._replayed:
            size = self._replayed.memory(shape, agent.bonus_refresh)
            items.append(MemoryItem("bonus", size, f"{agent.name}.bonus"))
            items.append(
                MemoryItem("activations", self._activation_bytes(chunking.size), None, True)
            )
        return items

    def allocate(self, shape: RolloutShape, chunking: Chunking) -> None:
        agent, num_envs = self.agent, shape.num_envs * self._replicas.num_workers
        self.replay.check_rollout_shape(num_envs, shape.length)
        super().allocate(shape, chunking)
        self._per_rollout = agent.updates_per_step * num_envs * shape.length
        work = agent.batch_size * agent.columns * self.executor.work_per_sample
        limits = (_BYTES_AT_ONCE // self._batch_bytes, _WORK_AT_ONCE // work, agent.target_period)
        self._at_once = max(1, int(min(_MOST_AT_ONCE, math.ceil(self._per_rollout), *limits)))

    def warm_up(self, rollout: Trajectory) -> None:
        if self.bonus:
            self.bonus.bonus.warm_up(rollout)
        self._store(rollout)

    def learn(self, rollout: Trajectory, progress: float) -> dict[str, float]:
        agent, metrics = self.agent, self._store(rollout)
        if self._replayed:
            metrics |= self._replayed.refresh(rollout.step_type.shape[1] - 1, agent.bonus_refresh)
        metrics |= agent.follow_budget(progress)
        due, self._owed[()] = divmod(self._owed + self._per_rollout + 1e-9, 1.0)
        if due and self.replay.can_sample:
            metrics |= self._update(int(due), progress)
        stored = (self.replay.head - self.replay.oldest) * self.replay.ring.num_envs
        return agent.conclude(metrics | {"replay_steps": stored})

    def state_variables(self) -> state.State:
        owed = state.ArrayState(lambda: self._owed)
        return super().state_variables() | state.nest_state(replay=self.replay, updates_owed=owed)

    def describe(self) -> str:
        agent = self.agent
        return (
            f"{super().describe()}\nIt makes {agent.updates_per_step:g} updates of "
            f"{agent.batch_size} samples for each step, from the last {self.replay.capacity:,} "
            f"steps ({console.format_bytes(self.replay.nbytes)})."
        )

    @property
    def _batch_bytes(self) -> int:
        ring = self.replay.ring
        return self.agent.batch_size * (self.agent.columns + 2 * ring.depth) * ring.step_bytes

    def _store(self, rollout: Trajectory) -> dict[str, float]:
        self.agent.observe(rollout)
        columns = self._replicas.join_arrays(self.replay.ring.columns_of(rollout))
        start = self.replay.add_columns(columns)
        return self._replayed.score_new(rollout, start) if self._replayed else {}

    def _update(self, due: int, progress: float) -> dict[str, float]:
        agent, replicas = self.agent, self._replicas
        rng, made = agent.numpy_random(), int(agent.train_step_counter.numpy())
        totals: dict[str, float] = collections.defaultdict(float)
        remaining = due
        while remaining:
            count = min(remaining, self._at_once, agent.target_period - made % agent.target_period)
            draw = self.replay.sample(agent.batch_size, rng, progress, self._at_once)
            keys, weights, ages = (
                x[:, replicas.worker_index :: replicas.num_workers].ravel() for x in draw
            )
            batches = Batches(weights, ages.astype(np.float32), np.int32(count))
            experience, batches = tf.nest.map_structure(
                tf.convert_to_tensor,
                (agent.read(self.replay, keys), batches),
                expand_composites=True,
            )
            sizes, metrics = agent.update(experience, batches, self._at_once)
            self.replay.update_priorities(draw.keys[:count], sizes.numpy()[:count])
            for name, value in metrics.items():
                totals[name] += value.numpy().item() * count / due
            made, remaining = made + count, remaining - count
        return totals
