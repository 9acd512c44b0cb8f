"""What the `Algorithm`s of our agents have in common."""

import tensorflow as tf

from tfa_ext import specs
from tfa_ext.agents.algorithm import Chunking, MemoryItem, Mode, RolloutShape
from tfa_ext.agents.chunked import ChunkedAgent
from tfa_ext.agents.policy import Policy
from tfa_ext.compute.first_order import FirstOrder
from tfa_ext.replay.buffer import ReplayBuffer
from tfa_ext.state import State, size_in_bytes

MIB = 2**20
# These allowances come from measured runs. benchmarks/memory_plan.py checks them.
_XLA_BYTES_PER_VARIABLE = 19 * MIB  # compiling a whole update takes a few kernels for each
_XLA_IMAGE_BYTES = 130 * MIB  # and more where it stacks, pools and standardises frames
_XLA_STEP_BYTES = 110 * MIB  # compiling only the steps of first-order optimisers
_GRADIENT_COPIES = 5  # a chunk's gradient, the running sum, and the optimiser's temporaries
_ACTIVATION_FACTOR = 0.85  # fused ops and reused buffers save more than the backward pass adds


class AgentAlgorithm:
    replay: ReplayBuffer | None = None

    def __init__(self, agent: ChunkedAgent) -> None:
        self.agent, self.executor, self.bonus = agent, agent.executor, agent.bonus_runner
        self.warm_up_steps = agent.warm_up_steps
        self.chunk_setting = f"{agent.name}.chunk_size"

    def policy(self, mode: Mode) -> Policy:
        return {
            "collect": self.agent.collect_policy,
            "warm_up": self.agent.warm_up_policy,
            "greedy": self.agent.policy,
            "sample": self.agent.eval_policy,
        }[mode]

    def allocate(self, shape: RolloutShape, chunking: Chunking) -> None:
        self.executor.chunk_size = chunking.size
        self.executor.allows_xla = chunking.allows_xla or self.executor.suits_xla

    def state_variables(self) -> State:
        return self.agent.state_variables()

    def describe(self) -> str:
        bonus = f" with {self.bonus.name}" if self.bonus else ""
        return f"{type(self.agent).__name__}{bonus}: {self.agent.num_weights:,} weights"

    def _activation_bytes(self, samples: int) -> int:
        return int(samples * self.agent.bytes_per_sample * _ACTIVATION_FACTOR)

    @property
    def _gradient_bytes(self) -> int:
        return _GRADIENT_COPIES * size_in_bytes(self.agent.learned_variables)

    def _weights_item(self, listed_elsewhere: int = 0) -> MemoryItem:
        of_bonus = size_in_bytes(self.bonus.own_state().values()) if self.bonus else 0
        weights = size_in_bytes(self.state_variables().values()) - listed_elsewhere - of_bonus
        size = self.executor.replicas.num_local * (weights + self._gradient_bytes)
        return MemoryItem("weights and optimiser", size, None, True)

    def _compiler_bytes(self, allows_xla: bool) -> int:
        agent = self.agent
        if self.executor.suits_xla:
            leaves = tf.nest.flatten(agent.time_step_spec.observation)
            size = _XLA_IMAGE_BYTES * any(map(specs.is_image, leaves))
            return size + _XLA_BYTES_PER_VARIABLE * len(agent.learned_variables)
        optimizers = (agent.optimizer, getattr(agent.bonus, "optimizer", None))
        has_steps = any(isinstance(each, FirstOrder) and each.suits_xla for each in optimizers)
        return _XLA_STEP_BYTES * (has_steps and allows_xla)
