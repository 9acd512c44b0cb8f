"""Generated spaces of every rank, dtype, start, nesting and kind of bound."""

import functools

import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from tf_agents.specs import tensor_spec

import tfa_ext
from tfa_ext.acting.collector import Collector
from tfa_ext.agents.on_policy import OnPolicy
from tfa_ext.environments.loading import inspect_environment
from tfa_ext.networks import encoder
from tfa_ext.run_folder.policy_export import PolicyExporter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Gymnasium's, of odd bounds
FLOAT_BOUNDS = [
    *[(-1, 1), (2, 7), (-900, -100), (3, 3), (1e4, 1e4 + 1e-2)],
    *[(0, np.inf), (40, np.inf), (-np.inf, -5), (-np.inf, np.inf)],
]
WHOLE_BOUNDS = [(0, 1), (0, 9), (3, 100), (5, 5)]
FLOATS = [np.float16, np.float32, np.float64]
INTEGERS = [np.uint8, np.int8, np.uint16, np.int32, np.int64]


def pick(rng, options):
    return options[rng.integers(len(options))]


def some_shape(rng, least_rank=0):
    return tuple(rng.integers(1, 4, rng.integers(least_rank, 5)).tolist())


def some_categories(rng):
    shape, start = some_shape(rng, 1), pick(rng, [0, 1, -3, 1000, 2**33])
    return pick(
        rng,
        [
            spaces.Discrete(rng.integers(1, 6), start=start),
            spaces.MultiDiscrete(
                rng.integers(1, 6, shape), start=rng.integers(3, size=shape) + start
            ),
            spaces.MultiDiscrete(rng.integers(2, 6, shape), dtype=pick(rng, INTEGERS)),
            spaces.MultiBinary(shape),
        ],
    )


def some_box(rng):
    shape, dtype = some_shape(rng), pick(rng, [*FLOATS, *FLOATS, *INTEGERS])
    kinds = np.array(FLOAT_BOUNDS if dtype in FLOATS else WHOLE_BOUNDS)
    bounds = kinds[rng.integers(len(kinds), size=pick(rng, [(), shape]))].astype(dtype)
    low, high = (np.broadcast_to(bounds[..., side], shape).copy() for side in (0, 1))
    return spaces.Box(low, high, shape, dtype)


def some_space(rng, depth):
    kind = rng.choice(5, p=[0.3, 0.3, 0.18, 0.18, 0.04] if depth else [0.48, 0.48, 0, 0, 0.04])
    if kind in (2, 3):
        parts = [some_space(rng, depth - 1) for _ in range(rng.integers(1, 4))]
        named = list(zip("zam", parts, strict=False))
        return spaces.Tuple(parts) if kind == 2 else spaces.Dict(named)
    if kind == 4:
        return pick(rng, [spaces.Sequence(spaces.Discrete(2)), spaces.Text(3)])
    return (some_categories, some_box)[kind](rng)


class Sampled(gymnasium.Env):
    """Shows samples of its space, and keeps the actions that it receives."""

    def __init__(self, observation_space, action_space, received):
        self.observation_space, self.action_space = observation_space, action_space
        self._received = received

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        self._received.append(action)
        return self.observation_space.sample(), 1.0, False, False, {}


def agent_for(info, agent_class=tfa_ext.AcktrAgent):
    network = functools.partial(tfa_ext.ActorCriticNetwork, hidden_sizes=(4,), shared=True)
    return agent_class(info.time_step_spec, info.action_spec, network=network)


@pytest.mark.parametrize("seed", range(60))
def test_categories_are_one_hot(seed):
    """Two inputs are then √2 apart for each element that differs, whatever its value."""
    space = some_categories(np.random.default_rng(seed))
    with tfa_ext.load_environment(lambda: Sampled(space, spaces.Discrete(2), []), 12, seed) as env:
        seen, spec = env.reset().observation, tensor_spec.from_spec(env.observation_spec())
    layer = encoder.Encoder(spec, encoder.NATURE_CONVOLUTIONS, tf.nn.relu)
    codes, flat = layer(tf.constant(seen)).numpy(), seen.reshape(12, -1)
    assert set(codes.ravel()) <= {0, 1} and (codes.sum(1) == flat.shape[1]).all()
    distances = np.square(codes[:, None] - codes).sum(-1)
    np.testing.assert_array_equal(distances, 2 * (flat[:, None] != flat).sum(-1))


@pytest.mark.parametrize("seed", range(16))
def test_a_space_is_refused_by_name_or_explored_and_exported(seed, tmp_path):
    rng, received = np.random.default_rng([1, seed]), []
    seen, actions = some_space(rng, 2), some_space(rng, seed % 8 == 7)
    make = functools.partial(Sampled, seen, actions, received)
    try:
        info = inspect_environment(make)
    except tfa_ext.ConfigError as error:
        names = [str(each)[:60] for each in (actions, seen)] + ["Sequence(", "Text("]
        assert "is not supported" in str(error) and any(name in str(error) for name in names)
        return
    agent = agent_for(info, (tfa_ext.AcktrAgent, tfa_ext.RndPpoAgent)[seed % 2])

    def play(policy, steps):
        received.clear()
        with tfa_ext.load_environment(make, 1, seed) as env:
            collector = Collector([env], policy.trajectory_spec, steps)
            collector.start(policy)
            rollout, _ = collector.collect()
            return tf.nest.map_structure(lambda x: np.array(x[0, :steps]), rollout.observation)

    play(agent.collect_policy, 60)
    assert all(map(actions.contains, received))
    taken, description = np.array(received).reshape(60, -1), info.layout.action
    has_room = np.ravel(description.high > description.low)
    assert (np.ptp(taken.astype(float), 0) > 0)[has_room].all()

    for weight in agent.network.weights:  # so that actions vary, and some leave their bounds
        weight.assign_add(rng.normal(size=weight.shape))
    observation = play(agent.policy, 12)
    PolicyExporter(OnPolicy(agent), info).export(tmp_path / "policy")
    saved = tf.saved_model.load(tmp_path / "policy")
    for t, action in enumerate(received):
        given = saved.greedy(tf.nest.map_structure(lambda x, t=t: x[t : t + 1], observation))
        np.testing.assert_array_equal(given[0], action)
