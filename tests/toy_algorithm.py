"""An off-policy algorithm and a bonus that the package does not know: tabular Q-learning."""

import gin
import gymnasium
import numpy as np
import tensorflow as tf
from tf_agents.agents.tf_agent import TFAgent
from tf_agents.specs import tensor_spec
from tf_agents.trajectories.policy_step import PolicyStep

import tfa_ext
from tfa_ext import algorithms, state
from tfa_ext.agents.algorithm import MemoryItem
from tfa_ext.compute.executor import Executor
from tfa_ext.compute.placement import Placement
from tfa_ext.exploration.runner import BonusRunner
from tfa_ext.policies.policy import Policy

CELLS, CAPACITY = 6, 512


def entry(presets):
    return algorithms.Entry("toy", f"{__name__}:TableAgent", f"{__name__}:Replaying", str(presets))


class Corridor(gymnasium.Env):
    """Pays 7 at its far end, which takes five steps to the right."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}
    observation_space, action_space = gymnasium.spaces.Discrete(CELLS), gymnasium.spaces.Discrete(2)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        self._cell = 0
        return 0, {}

    def step(self, action):
        self._cell = max(0, self._cell + 2 * action - 1)
        has_arrived = self._cell == CELLS - 1
        return self._cell, 7.0 * has_arrived, has_arrived, False, {}

    def render(self):
        return np.full((64, 64, 3), 40 * self._cell, np.uint8)


gymnasium.register("Corridor-v0", Corridor, max_episode_steps=12)


@gin.configurable
class CellBonus(tfa_ext.Bonus):
    """Pays 1 / √count for a cell that is new to the episode."""

    title = "cell bonus"

    def __init__(self):
        super().__init__(episodic=True)

    def build(self, observation_spec):
        self.counts = np.zeros(CELLS, np.int64)

    def reset(self):
        return np.zeros(CELLS, bool)

    def visit(self, observation, memory):
        rows = np.arange(len(observation))
        is_new = ~memory[rows, observation]
        memory[rows, observation] = True
        np.add.at(self.counts, observation[is_new], 1)
        return is_new / np.sqrt(np.maximum(self.counts[observation], 1))

    def metrics(self):
        return {"cells_seen": np.count_nonzero(self.counts)}


class EpsilonGreedy(Policy):
    def __init__(self, time_step_spec, action_spec, table, epsilon):
        self._table, self._epsilon = table, epsilon
        super().__init__(time_step_spec, action_spec, is_random=epsilon > 0)

    def decide(self, observation, step_type, state, seed):
        best = tf.argmax(tf.gather(self._table, observation), -1, tf.int32)
        draw = tf.random.stateless_uniform(tf.shape(best), seed)
        return PolicyStep(tf.where(draw < self._epsilon / 2, 1 - best, best), state, ())


@gin.configurable
class TableAgent(TFAgent):
    def __init__(self, time_step_spec, action_spec, bonus=None):
        specs = tensor_spec.from_spec((time_step_spec, action_spec))
        self.table, self.bonus = tf.Variable(tf.zeros([CELLS, 2])), bonus
        policies = [EpsilonGreedy(*specs, self.table, epsilon) for epsilon in (0, 0.8)]
        super().__init__(*specs, *policies, train_sequence_length=2)

    def _train(self, experience, weights):
        raise NotImplementedError("Replaying updates the table itself.")


class Replaying:
    warm_up_steps, chunk_setting, replay = 32, None, None

    def __init__(self, agent):
        self.agent, self.executor = agent, Executor(Placement(64))
        seen = agent.time_step_spec.observation
        self.bonus = BonusRunner("TableAgent.bonus", agent.bonus, seen, self.executor)
        self._sampling = EpsilonGreedy(agent.time_step_spec, agent.action_spec, agent.table, 0.1)
        self._replay, self._count = np.zeros((CAPACITY, 5), np.float32), tf.Variable(0)

    def policy(self, mode):
        own = {"greedy": self.agent.policy, "sample": self._sampling}
        return own.get(mode, self.agent.collect_policy)

    def memory(self, shape, chunking):
        bonus = MemoryItem("bonus", self.bonus.host_bytes(*shape))
        return [MemoryItem("replay", self._replay.nbytes), bonus]

    def allocate(self, shape, chunking):
        self.executor.placement = self.executor.placement.within(*chunking)

    def warm_up(self, rollout):
        reward = rollout.reward[:, :-1] + 0.01 * self.bonus.score(rollout).raw
        cell, action, discount = rollout.observation, rollout.action, rollout.discount
        steps = np.stack([cell[:, :-1], action[:, :-1], reward, discount[:, :-1], cell[:, 1:]], -1)
        for step in steps[~rollout.is_boundary().numpy()[:, :-1]]:
            self._replay[int(self._count.assign_add(1) - 1) % CAPACITY] = step

    def learn(self, rollout, progress, annealing):
        self.warm_up(rollout)
        table = self.agent.table.numpy()
        for cell, action, reward, discount, following in self._replay[: int(self._count)]:
            table[int(cell), int(action)] = reward + 0.9 * discount * table[int(following)].max()
        self.agent.table.assign(table)
        return {"replayed": min(int(self._count), CAPACITY)} | self.bonus.conclude()

    def state_variables(self):
        replay = state.ArrayState(lambda: self._replay)
        parts = {"table": self.agent.table, "count": self._count, "bonus": self.agent.bonus}
        return state.nest_state(replay=replay, **parts)

    def describe(self):
        return "A table of values"
