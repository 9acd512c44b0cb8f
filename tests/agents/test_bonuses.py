"""The bonuses against slow answers, and what a user's own may and may not do."""

import collections

import keras
import numpy as np
import pytest
import tensorflow as tf
from rollouts import (
    FIRST,
    LAST,
    VECTOR,
    compiles,
    make_agent,
    random_outcomes,
    random_rollout,
    state_of,
    update,
)
from tf_agents.specs import BoundedArraySpec
from tf_agents.trajectories import trajectory

import tfa_ext
from tfa_ext import Bonus, RndBonus, state
from tfa_ext.compute.executor import Executor
from tfa_ext.compute.placement import Placement
from tfa_ext.exploration.runner import BonusRunner

pytestmark = pytest.mark.usefixtures("_without_xla")
FRAMES = BoundedArraySpec((37, 42, 2), np.uint8, 0, 255, name="observation_stack2")
GRID = BoundedArraySpec((2, 3, 2), np.int64, [1, 0], [3, 1], "observation_onehot")


def runner(bonus, spec=VECTOR):
    return BonusRunner("bonus", bonus, spec, Executor(Placement(7)))


def stream(seed, draw, batch_size=3, columns=24):
    rng = np.random.default_rng(seed)
    outcomes = random_outcomes(rng, batch_size, columns)
    return outcomes._replace(observation=tf.constant(draw(rng, (batch_size, columns))))


def episodes(observations):
    """One in each row, without a reward."""
    zeros = tf.zeros(np.shape(observations)[:2])
    steps = trajectory.mid(tf.constant(observations), (), (), zeros, zeros + 1)
    return steps._replace(step_type=tf.pad(steps.step_type[:, 1:], [[0, 0], [1, 0]]))


def few_points(rng, shape):
    return (rng.integers(-1, 1, (*shape, 3)) + rng.uniform(0.1, 0.9, (*shape, 3))).astype("float32")


def few_frames(rng, shape):
    return (
        rng.choice(np.uint8([0, 90, 255]), (*shape, 2, 2, 2)).repeat(21, 2).repeat(21, 3)[:, :, :37]
    )


def in_two_rollouts(bonus, whole, spec=VECTOR):
    """The raw bonus, where the first rollout's last column is the second's first."""
    held = runner(bonus, spec)
    parts = [
        tf.nest.map_structure(lambda x, s=s: x[:, s], whole) for s in (slice(10), slice(9, None))
    ]
    unchanged = held.score(parts[0], learn=False).raw
    raw = np.concatenate([held.score(part).raw for part in parts], 1)
    np.testing.assert_array_equal(unchanged != 0, raw[:, :9] != 0)
    return raw


def slow_first_visits(whole, resolution):
    kind, cells = whole.step_type.numpy(), np.floor(whole.observation.numpy() / resolution)
    result = np.zeros_like(kind[:, 1:])
    for b in range(len(kind)):
        seen = set()
        for t in range(result.shape[1]):
            if kind[b, t] == FIRST:
                seen = {tuple(cells[b, t])}
            if kind[b, t] != LAST:
                result[b, t] = tuple(cells[b, t + 1]) not in seen
                seen.add(tuple(cells[b, t + 1]))
    return result


@pytest.mark.parametrize("seed", range(4))
def test_first_visits_are_those_of_a_set_for_each_episode(seed):
    whole = stream(seed, few_points)
    expected = slow_first_visits(whole, 1.0)
    assert 0 < expected.sum() < np.sum(whole.step_type[:, :-1] != LAST)
    raw = in_two_rollouts(tfa_ext.FirstVisitBonus(resolution=1.0), whole)
    np.testing.assert_array_equal(raw, expected)


def test_a_full_episodic_memory_errs_as_seldom_as_it_says():
    bonus = tfa_ext.FirstVisitBonus(resolution=1.0, capacity=288)
    points = np.arange(200 * 288 * 3, dtype=np.float32).reshape(200, 288, 3)
    assert 1 / 700 < 1 - runner(bonus).score(episodes(points)).raw.numpy()[:, 223:].mean() < 1 / 150


@pytest.mark.parametrize(("seed", "stages"), [(0, 1), (1, 2), (2, 5)])
def test_the_factored_count_is_that_of_a_counter(seed, stages):
    whole = stream(seed, few_frames)
    whole = whole._replace(reward=tf.round(whole.reward / 3))
    kind, reward, frames = whole.step_type.numpy(), whole.reward.numpy(), whole.observation.numpy()
    counts, seen, stage = collections.Counter(), [set(), set(), set()], [0, 0, 0]

    def visit(rows, t):
        fresh = {}
        for b in rows:
            blocks = frames[b, t, :36, :40, 1].reshape(4, 9, 8, 5).mean((1, 3))
            features = {(stage[b], at, int(x * 4 / 256)) for at, x in np.ndenumerate(blocks)}
            fresh[b] = features - seen[b]
            seen[b] |= features
            counts.update(fresh[b])
        return fresh

    expected, found = np.zeros((3, 23)), {}
    for t in range(23):
        starting, going = np.flatnonzero(kind[:, t] == FIRST), np.flatnonzero(kind[:, t] != LAST)
        for b in starting:
            seen[b], stage[b] = set(), 0
        visit(starting, t)
        for b in going:
            stage[b] = min(stage[b] + (reward[b, t] > 0), stages - 1)
        found |= {(b, t): new for b, new in visit(going, t + 1).items()}
        if t in (8, 22):  # a rollout is counted before it is weighed
            for place, new in found.items():
                expected[place] = max((counts[x] ** -0.5 for x in new), default=0)
            found = {}
    bonus = tfa_ext.FactoredCountBonus(block=(9, 5), levels=4, stages=stages)
    np.testing.assert_allclose(in_two_rollouts(bonus, whole, FRAMES), expected, rtol=1e-6)
    assert bonus.metrics()["features_seen"] == len(counts)
    assert (max(stage for stage, *_ in counts) > 0) == (stages > 1)
    assert bonus.metrics()["first_visit_share"] == pytest.approx(
        (expected[:, 9:] > 0).sum() / (kind[:, 9:-1] != LAST).sum()
    )


def test_a_place_that_was_crossed_in_one_scene_is_new_in_the_next():
    def bonuses(**options):
        bonus = tfa_ext.FactoredCountBonus(block=(4, 4), power=1.0, **options)
        bonus.build(FRAMES)
        walk = [(0, 0), (0, 1), (1, 0), (1, 1), (1, 1), (2, 1), (0, 1), (0, 2)]
        frames = np.zeros((3, len(walk), *FRAMES.shape), np.uint8)
        for t, (room, place) in enumerate(walk):
            frames[:, t, 20:] = (0, 100, 200)[room]
            frames[:, t, :4, 4 * place : 4 * place + 4] = 255
        paid = 3 * bonus.score(episodes(frames)).raw.numpy()[0]
        return paid.tolist(), bonus.metrics().get("scenes_seen")

    assert bonuses() == ([1, 1, 0, 0, 1, 0, 1], None)
    assert bonuses(scenes=4) == ([1, 1, 1, 0, 1, 0, 1], 3)
    assert bonuses(scenes=2) == ([1, 1, 1, 0, 1, 0, 1], 2)
    with pytest.raises(tfa_ext.ConfigError, match="1 for a grid"):
        tfa_ext.FactoredCountBonus(scenes=2).build(GRID)


def test_noveld_pays_for_a_rise_in_novelty_on_first_visits():
    whole, bonus = stream(0, lambda *args: few_points(*args) / 10), tfa_ext.NovelDBonus(ratio=0.8)
    raw = runner(bonus).score(whole).raw
    inputs = bonus.normalizer([tf.reshape(whole.observation, [-1, 3])])
    norms = np.linalg.norm(bonus.predictor(inputs) - bonus.target(inputs), axis=1).reshape(3, 24)
    expected = np.maximum(norms[:, 1:] - 0.8 * norms[:, :-1], 0) * slow_first_visits(whole, 0.1)
    np.testing.assert_allclose(raw, expected, atol=1e-4)


def test_a_sum_weighs_its_scaled_parts_and_trains_and_saves_each():
    whole = stream(0, few_points)

    def parts():
        tf.keras.utils.set_random_seed(0)
        return [RndBonus(coefficient=0.5), tfa_ext.FirstVisitBonus(coefficient=3.0, resolution=1.0)]

    rnd, visits = (runner(part).score(whole).scaled for part in parts())
    total = tfa_ext.BonusSum(parts())
    held = runner(total)
    novelty = held.score(whole)
    np.testing.assert_allclose(novelty.raw, 0.5 * rnd + 3 * visits, rtol=1e-4)
    assert total.episodic and held.train(whole, novelty)["predictor_loss"] > 0
    assert "first_visit_share" in held.conclude()
    assert {"part_0/predictor/0", "part_1/scaler/running"} <= total.state_variables().keys()


class Doubled(RndBonus):
    def build(self, observation_spec):
        super().build(observation_spec)
        self.factor = tf.Variable(2.0)

    def score(self, experience, learn=True):
        novelty = super().score(experience, learn)
        return novelty._replace(raw=0 * novelty.raw + self.factor)


class OwnNovelty(RndBonus):
    def novelty_of(self, observation):
        return 0 * super().novelty_of(observation) + 2


class OwnVisit(Bonus):
    def visit(self, observation, memory):
        return np.full(len(observation), 2.0)


class InTensorFlow(Bonus):
    def score(self, experience, learn=True):
        return tf.fill(tf.shape(experience.reward[:, 1:]), 2.0)


@pytest.mark.parametrize("make", [Doubled, OwnNovelty, OwnVisit, InTensorFlow])
def test_an_override_takes_effect_in_the_agent(make):
    agent = make_agent(tfa_ext.RndPpoAgent, bonus=make(gamma=0.0), num_epochs=1, num_minibatches=1)
    compiles(agent, make is Doubled)
    metrics = update(agent, random_rollout(agent, 3, 5))
    assert metrics["bonus_raw"] == pytest.approx(2)
    assert metrics["bonus_scaled"] == pytest.approx(100)  # by the floor, since it never varies
    assert ("bonus/own/factor" in agent.state_variables()) == (make is Doubled)


def faulty(**methods):
    return type("Mine", (Bonus,), methods)()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (faulty, "must override"),
        (lambda: faulty(__init__=lambda self: None), "must call super"),
        (
            lambda: faulty(visit=lambda self, x, memory: np.zeros((len(x), 1))),
            "one number for each",
        ),
        (lambda: faulty(score=lambda self, x, learn: x.reward), "a column fewer"),
        (lambda: faulty(visit=lambda self, x, memory: np.full(len(x), np.nan)), "not finite"),
        (tfa_ext.FactoredCountBonus, "needs one image"),
        (lambda: RndBonus, "an instance"),
        (lambda: type("Mine", (RndBonus,), {"visit": OwnVisit.visit})(), "never calls"),
        (lambda: RndBonus(use_error=False), "new_parts is off"),
    ],
)
def test_a_bonus_that_cannot_work_says_why(make, words):
    with pytest.raises((tfa_ext.ConfigError, tfa_ext.TrainingError), match=words):
        runner(make()).score(stream(0, few_points))


def test_an_episode_longer_than_its_memory_stops_the_run():
    bonus = tfa_ext.FirstVisitBonus(resolution=1.0, capacity=20)
    held, places = runner(bonus), np.float32([*range(20), *range(21)])[None, :, None] * [1, 1, 1]
    held.score(episodes(places[:, :-1]))  # only new ones count
    with pytest.raises(tfa_ext.TrainingError, match="FirstVisitBonus.capacity = 20"):
        held.score(episodes(places))
    with pytest.raises(tfa_ext.ConfigError, match="Lower FirstVisitBonus.capacity"):
        tfa_ext.FirstVisitBonus(capacity=10**13).build(VECTOR)


def test_a_bonus_hears_the_action_and_the_reward_that_led_to_each_visit():
    class Echo(Bonus):
        def reset(self):
            return np.zeros(1)

        def hear(self, action, reward, memory):
            memory[:, 0] = 10 * action + reward

        def visit(self, observation, memory):
            return memory[:, 0] + observation[:, 0]

    whole = stream(3, few_points)
    whole = whole._replace(action=tf.constant(np.random.default_rng(0).integers(5, size=(3, 24))))
    steps = tf.nest.map_structure(np.asarray, whole)
    expected = (10 * steps.action + steps.reward)[:, :-1] + steps.observation[:, 1:, 0]
    expected *= steps.step_type[:, :-1] != LAST
    np.testing.assert_allclose(in_two_rollouts(Echo(), whole), expected, rtol=1e-5)


class Counting(Bonus):
    def __init__(self, size):
        super().__init__()
        self.size, self.visits = size, 0

    def visit(self, observation, memory):
        self.visits += len(observation)
        return np.full(len(observation), self.size)


def test_a_number_that_changes_is_saved_and_a_setting_is_not():
    first, resumed, whole = runner(Counting(1.5)), runner(Counting(2.5)), stream(0, few_points)
    first.score(whole, learn=False)
    assert first.bonus.visits == 0
    first.score(whole)
    for name, variable in resumed.bonus.state_variables().items():
        variable.assign(first.bonus.state_variables()[name].numpy())
    assert resumed.bonus.visits == first.bonus.visits > 50 and resumed.bonus.size == 2.5


def test_state_that_no_checkpoint_would_hold_stops_the_run():
    def visit(self, observation, memory):
        self.table.update(map(bytes, observation))
        return np.ones(len(observation))

    held = runner(faulty(build=lambda self, _: setattr(self, "table", set()), visit=visit))
    held.score(stream(0, few_points))
    with pytest.raises(tfa_ext.TrainingError, match="Mine.table changes, but no checkpoint"):
        held.conclude()
    with pytest.raises(tfa_ext.ConfigError, match="layer comes from Keras 3"):
        runner(faulty(build=lambda self, _: setattr(self, "layer", keras.layers.Dense(2))))


def test_a_stock_checkpoint_holds_the_counts_and_the_clips(tmp_path):
    def make():
        imitation = tfa_ext.SelfImitation(clips=2, clip_length=3, batch_size=2)
        options = {"bonus": tfa_ext.FactoredCountBonus(), "num_epochs": 1, "num_minibatches": 1}
        return make_agent(tfa_ext.RndPpoAgent, GRID, imitation=imitation, **options)

    trained, fresh = make(), make()
    update(trained, random_rollout(trained, 3, 9))
    path = tf.train.Checkpoint(agent=trained).save(tmp_path / "ckpt")
    tf.train.Checkpoint(agent=fresh).restore(path).assert_consumed()
    np.testing.assert_equal(state_of(fresh), state_of(trained))
    assert fresh.bonus.counts.any() and state_of(fresh)["clips/gaps"].any()


@pytest.mark.parametrize("focus", [None, [], [(1, 2), (0, 1)]])
def test_the_count_of_a_grid_takes_each_place_with_its_content(focus):
    bonus, rng = tfa_ext.FactoredCountBonus(stages=1, focus=focus), np.random.default_rng(0)
    bonus.build(GRID)
    places = {cell: cell if focus is None or cell in focus else None for cell in np.ndindex(2, 3)}
    counts = {}
    for _ in range(6):
        grids, seen, found = rng.integers([1, 0], [4, 2], (9, 2, 3, 2)), set(), []
        for grid in grids:
            found.append({(place, *grid[cell]) for cell, place in places.items()} - seen)
            counts |= {feature: counts.get(feature, 0) + 1 for feature in found[-1]}
            seen |= found[-1]
        wanted = [max((counts[feature] ** -0.5 for feature in new), default=0) for new in found]
        np.testing.assert_allclose(bonus.score(episodes(grids[None])).raw[0], wanted[1:], 1e-6)
    assert bonus.counts.sum() == sum(counts.values())
    own = set(filter(state.is_own, bonus.state_variables()))
    assert own == {"own/_codes", "own/_lowest", "own/counts", "own/fence"}


@pytest.mark.parametrize(
    ("spec", "focus", "words"),
    [
        (GRID, (1, 2), "pairs of indices"),
        (GRID, [(1, -1)], "focus"),
        (GRID, [(2, 1)], "cells of the 2 x 3 grid"),
        (FRAMES, [(1, 2)], "None for an image"),
    ],
)
def test_a_focus_that_names_no_cells_is_refused(spec, focus, words):
    with pytest.raises(tfa_ext.ConfigError, match=words):
        tfa_ext.FactoredCountBonus(focus=focus).build(spec)
