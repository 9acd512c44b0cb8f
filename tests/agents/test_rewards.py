"""Neither an offset of the rewards nor a unit of the observations changes what is learnt."""

import numpy as np
import pytest
import tensorflow as tf
from rollouts import (
    CONTINUOUS,
    assert_same_update,
    make_agent,
    random_outcomes,
    random_rollout,
    state_of,
    update,
)
from tf_agents.trajectories.trajectory import Trajectory

import tfa_ext
from tfa_ext.compute.replicas import Replicas
from tfa_ext.exploration.effort import Effort
from tfa_ext.learning.returns import episodic_advantages
from tfa_ext.normalization.moments import Moments
from tfa_ext.normalization.rewards import RewardCentre

pytestmark = pytest.mark.usefixtures("_without_xla")
ONCE = {"num_epochs": 1, "num_minibatches": 2}


def default_bonus():
    return tfa_ext.RndBonus(new_parts=True, yields_at=0.25, breadth=0.03)


def timed(rollout, offset=0.0, factor=1.0):
    """Its episodes end only at a time limit."""
    reward = tf.where(rollout.is_boundary(), 0.0, factor * rollout.reward + offset)
    return rollout._replace(reward=reward, discount=tf.ones_like(reward))


@pytest.mark.parametrize(
    ("agent_class", "options"),
    [
        (tfa_ext.RndPpoAgent, lambda: ONCE | {"use_rnd": False}),
        (
            tfa_ext.RndPpoAgent,
            lambda: ONCE | {"bonus": default_bonus(), "reward_transform": "bound"},
        ),
        (tfa_ext.AcktrAgent, dict),
    ],
)
def test_an_offset_changes_no_update(agent_class, options):
    agent = make_agent(agent_class, action=CONTINUOUS, **options())
    before, rollouts = state_of(agent), [random_rollout(agent, 3, 11, seed) for seed in (0, 1)]

    def learnt(offset):
        for name, variable in agent.state_variables().items():
            variable.assign(before[name])
        if agent.bonus:
            agent.bonus._memories._kept.clear()
            agent.bonus._features.coordinates._sums.clear()
        for rollout in rollouts:
            update(agent, timed(rollout, offset))
        return state_of(agent)

    plain = learnt(0)
    for offset in (-1, 10):
        assert_same_update(before, plain, learnt(offset), tolerance=0.02)


@pytest.mark.parametrize("seed", range(3))
def test_centred_rewards_give_the_true_advantages_also_where_episodes_terminate(seed):
    rng, gamma = np.random.default_rng(seed), 0.9
    first, later = timed(random_outcomes(rng, 3, 8), 7), random_outcomes(rng, 4, 13)
    centre, is_real_step = RewardCentre(gamma), ~first.is_boundary()
    centre.update(first.reward, first.discount, is_real_step)
    ranked = np.sort(first.reward[is_real_step])
    assert centre.baseline == ranked[(len(ranked) - 1) // 2] and not later.discount.numpy().all()
    centre.update(later.reward, later.discount, ~later.is_boundary())
    values = tf.constant(rng.normal(size=(4, 13)), tf.float32)

    def advantages(rewards, values):
        return episodic_advantages(later, rewards[:, :-1], values, gamma, 0.8)

    true = advantages(later.reward, values + ranked[(len(ranked) - 1) // 2] / (1 - gamma))
    centred = advantages(centre(later.reward, later.discount), values)
    np.testing.assert_allclose(centred, true, atol=1e-4)


def test_a_task_that_terminates_at_once_keeps_its_own_zero():
    steps, centre = random_outcomes(np.random.default_rng(0), 4, 13), RewardCentre(0.9)
    centre.update(steps.reward + 5, steps.discount, ~steps.is_boundary())
    assert centre.baseline == 0 and not centre.is_constant


def test_the_task_counts_from_its_first_unequal_reward():
    agent = make_agent(tfa_ext.RndPpoAgent, bonus=default_bonus(), reward_transform="bound", **ONCE)
    rollout = random_rollout(agent, 3, 11)
    assert update(agent, timed(rollout, -3, factor=0))["bonus_share"] == 1
    assert update(agent, timed(rollout, -3))["bonus_share"] < 0.9


@pytest.mark.parametrize("wrap", [lambda bonus: bonus, lambda bonus: tfa_ext.BonusSum([bonus])])
def test_a_subclass_and_a_sum_keep_the_weight_of_effort(wrap):
    class Doubled(tfa_ext.RndBonus):
        def score(self, experience, learn=True):
            return 2 * super().score(experience, learn).raw

    bonus = wrap(Doubled(new_parts=True, use_error=False))
    agent = make_agent(tfa_ext.RndPpoAgent, action=CONTINUOUS, bonus=bonus)
    rollout = timed(random_rollout(agent, 30, 4))
    centred = rollout.action - tf.reduce_mean(rollout.action, [0, 1])
    rollout = rollout._replace(reward=-tf.reduce_sum(tf.square(centred), -1))
    assert float(agent.explorer.score(rollout).task_weight) == pytest.approx(1e-3, 0.01)


def steps_with(reward, action, terminates=False):
    types, discount = np.ones(reward.shape, np.int32), np.ones(reward.shape, np.float32)
    discount[0, 5] = not terminates
    return Trajectory(types, (), action, (), types, np.float32(reward), discount)


def weights_of(*rollouts, growth=1.0):
    effort, weights = Effort(Replicas()), []
    for number, rollout in enumerate(rollouts):
        effort.follow(rollout, int(1000 * growth**number), number == 0)
        weights.append(effort.weight)
    return weights


@pytest.mark.parametrize("offset", [-1, 0, 10])
def test_only_a_cost_of_effort_weighs_less_and_only_while_the_search_lasts(offset):
    rng = np.random.default_rng(0)
    push, choice = rng.normal(0, 0.6, (20, 1001, 3)), rng.integers(4, size=(20, 1001))
    cost = offset - np.square(push.clip(-1, 1)).sum(2)
    effort, fuel = steps_with(cost, push), steps_with(offset - 0.3 * (choice == 2), choice)
    goal = steps_with(cost + 100 * np.eye(20, 1001), push)

    def fading(*idle):
        return pytest.approx([min(1, np.exp((steps / 30) ** 2) / 1000) for steps in idle])

    assert weights_of(*[effort] * 5) == fading(20 / 3, 20, 40, 60, 80)
    assert weights_of(*[effort] * 12, growth=1.03) == fading(*np.arange(1, 13) * 20 / 3)
    first, mild = weights_of(effort)[0], np.exp(1 / 9) / 1e4
    assert weights_of(*[fuel] * 5, growth=2)[::4] == pytest.approx([mild, 1])
    for gain in (offset + push[..., 0], 2 * offset - cost):
        assert weights_of(steps_with(gain, push)) == [1]
    assert weights_of(effort, goal, effort, growth=2) == [first, 1, 1]
    assert weights_of(effort, steps_with(cost, push, terminates=True)) == [first, 1]

    wrong = offset - (choice != rng.integers(4, size=choice.shape))
    sales = cost + 0.3 * rng.normal(size=cost.shape)
    assert weights_of(steps_with(wrong, choice)) == weights_of(steps_with(sales, push)) == [1]
    weights = weights_of(*[steps_with(wrong, choice, terminates=True)] * 5)
    assert weights[::4] == pytest.approx([1 if offset > 0 else mild, 1])


@pytest.mark.parametrize("spares_constants", [False, True])
def test_standardising_knows_no_unit(spares_constants):
    values = np.random.default_rng(0).normal(3, 2, (50, 1)) * [1e-20, 1e-7, 1, 1e12]
    moments, given = Moments([4]), tf.constant(values, tf.float32)
    moments.merge(moments.sums(given, tf.ones(50, tf.bool)))
    result = moments.standardize(given, 10, spares_constants=spares_constants)
    np.testing.assert_allclose(result, (values - values.mean(0)) / values.std(0), atol=1e-5)
