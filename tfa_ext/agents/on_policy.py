"""The `Algorithm` of the agents that learn from each rollout once and keep none."""

import tensorflow as tf
from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext import specs
from tfa_ext.agents.actor_critic import ActorCriticAgent
from tfa_ext.agents.algorithm import Chunking, MemoryItem, Mode, RolloutShape
from tfa_ext.agents.policy import Policy
from tfa_ext.compute.first_order import FirstOrder
from tfa_ext.kfac.optimizer import Kfac
from tfa_ext.state import State, size_in_bytes

_MIB = 2**20
# These allowances come from measured runs. benchmarks/memory_plan.py checks them.
_XLA_BYTES_PER_VARIABLE = 19 * _MIB  # compiling a whole update takes a few kernels for each
_XLA_IMAGE_BYTES = 130 * _MIB  # and more where it stacks, pools and standardises frames
_XLA_STEP_BYTES = 110 * _MIB  # compiling only the steps of first-order optimisers
_RECURRENT_BYTES = 64 * _MIB  # compiling the loop over time and its gradient
_BYTES_PER_ROW = 256  # advantages, returns, shuffles and their temporaries
_GRADIENT_COPIES = 5  # a chunk's gradient, the running sum, and the optimiser's temporaries
_ACTIVATION_FACTOR = 0.85  # fused ops and reused buffers save more than the backward pass adds


class OnPolicy:
    def __init__(self, agent: ActorCriticAgent) -> None:
        self.agent, self.executor, self.bonus = agent, agent.executor, agent.bonus_runner
        self.warm_up_steps = agent.warm_up_steps
        self.chunk_setting = f"{agent.name}.chunk_size"
        self._kfac = agent.optimizer if isinstance(agent.optimizer, Kfac) else None

    def policy(self, mode: Mode) -> Policy:
        return {
            "collect": self.agent.collect_policy,
            "warm_up": self.agent.warm_up_policy,
            "greedy": self.agent.policy,
            "sample": self.agent.eval_policy,
        }[mode]

    def memory(self, shape: RolloutShape, chunking: Chunking) -> list[MemoryItem]:
        agent, devices = self.agent, self.executor.replicas.num_local
        rows = shape.num_envs * (shape.length + 1)
        # A recurrent policy takes whole sequences, and collection takes every environment at once.
        chunk = min(max(chunking.size, shape.length if agent.network.state_spec else 1), rows)
        samples = max(chunk * devices, shape.num_envs)
        activations = int(samples * agent.bytes_per_sample * _ACTIVATION_FACTOR)
        gradients = _GRADIENT_COPIES * size_in_bytes(agent.learned_variables)
        factors = self._kfac.state_bytes if self._kfac else 0
        of_bonus = size_in_bytes(self.bonus.own_state().values()) if self.bonus else 0
        weights = size_in_bytes(self.state_variables().values()) - factors - of_bonus
        items = [
            MemoryItem("runtime", self._compiler_bytes(chunking.allows_xla)),
            MemoryItem("rollout", rows * _BYTES_PER_ROW),
            MemoryItem("activations", activations, self.chunk_setting, True),
            MemoryItem("weights and optimiser", devices * (weights + gradients), None, True),
        ]
        if self._kfac:
            # Its workspace counts gradients too, and comes after the main pass has freed its own.
            workspace = self._kfac.workspace_bytes(min(chunk, agent.fisher_samples or chunk))
            extra = max(0, workspace - activations - gradients)
            items.append(MemoryItem("K-FAC factors", factors + extra, None, True))
        if self.bonus:
            items.append(MemoryItem("bonus", self.bonus.host_bytes(*shape), f"{agent.name}.bonus"))
        return items

    def allocate(self, shape: RolloutShape, chunking: Chunking) -> None:
        self.agent.check_rollout_shape(*shape)
        self.executor.chunk_size = chunking.size
        self.executor.allows_xla = chunking.allows_xla or self.executor.suits_xla

    def warm_up(self, rollout: Trajectory) -> None:
        self.agent.warm_up(rollout)

    def learn(self, rollout: Trajectory, progress: float) -> dict[str, float]:
        return self.agent.update(rollout, progress)

    def state_variables(self) -> State:
        return self.agent.state_variables()

    def describe(self) -> str:
        bonus = f" with {self.bonus.name}" if self.bonus else ""
        text = f"{type(self.agent).__name__}{bonus}: {self.agent.num_weights:,} weights"
        return f"{text}\n{self._kfac.describe()}" if self._kfac else text

    def _compiler_bytes(self, allows_xla: bool) -> int:
        agent = self.agent
        size = _RECURRENT_BYTES * bool(agent.network.state_spec)
        if self.executor.suits_xla:
            leaves = tf.nest.flatten(agent.time_step_spec.observation)
            size += _XLA_IMAGE_BYTES * any(map(specs.is_image, leaves))
            return size + _XLA_BYTES_PER_VARIABLE * len(agent.learned_variables)
        optimizers = (agent.optimizer, getattr(agent.bonus, "optimizer", None))
        has_steps = any(isinstance(each, FirstOrder) and each.suits_xla for each in optimizers)
        return size + _XLA_STEP_BYTES * (has_steps and allows_xla)
