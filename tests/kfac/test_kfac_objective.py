"""`Kfac.step` on an `Objective`, against the same step made by hand from the whole batch."""

import dataclasses
import itertools

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tfa_ext.compute.executor import Executor
from tfa_ext.compute.placement import Placement
from tfa_ext.kfac.optimizer import Kfac
from tfa_ext.optimizers.interface import Batch, Objective, Sampled
from tfa_ext.supervision import phases

RNG = np.random.default_rng(0)
# The first ten rows are small, so factors from them alone miss nearly all of the curvature.
X = tf.constant(
    RNG.normal([6, 0, -2], 1, (23, 3)) * np.repeat([0.02, 1], [10, 13])[:, None], "float32"
)
Y, NOISE = tf.constant(RNG.normal(size=(2, 23, 2)), "float32")
ROWS = tf.range(23)
PARTS = [ROWS[:10], ROWS[10:17], ROWS[13:20], ROWS[16:]]
PENALTY, TARGET = 0.3, 0.004


class Regression:
    def __init__(self, **changes):
        tf_keras.utils.set_random_seed(0)
        self.model = tf_keras.Sequential([tf_keras.layers.Input([3]), tf_keras.layers.Dense(2)])
        self.kfac = Kfac(self.model, kl_clip=0.02, momentum=0.4, inverse_period=1)
        self.executor = Executor(Placement(12))
        objective = Objective(
            self.loss,
            penalties=lambda: [PENALTY * tf.reduce_sum(self.model.weights[0] ** 2)],
            log_likelihood=self.log_likelihood,
            kl=self.kl,
            target_kl=lambda: TARGET,
            subsample=lambda old: (Batch(PARTS[0], (old,)), [Batch(x, (old,)) for x in PARTS[1:]]),
        )
        self.objective = dataclasses.replace(objective, **changes)

    def errors(self, rows, wanted):
        picked = tf.maximum(rows, 0)
        counts = tf.cast(rows >= 0, tf.float32)
        errors = self.model(tf.gather(X, picked)) - tf.gather(wanted, picked)
        return errors * counts[:, None], tf.reduce_sum(counts)

    def loss(self, rows, old):
        errors, count = self.errors(rows, Y)
        return {"loss": tf.reduce_sum(errors**2), "weight": count}

    def log_likelihood(self, rows, old):
        picked = tf.maximum(rows, 0)
        terms = self.model(tf.gather(X, picked)) * tf.gather(NOISE, picked)
        return Sampled(tf.reduce_sum(terms, 1), rows >= 0)

    def kl(self, rows, old):
        errors, count = self.errors(rows, old)
        first, second = tf.unstack(0.5 * tf.reduce_sum(errors**2, 0))
        return {"kl": first, "other_kl": second, "weight": count}

    def step(self):
        return self.kfac.step(self.executor, self.objective, Batch(ROWS, (self.model(X),)))

    def step_by_hand(self, parts):
        model, kfac, old = self.model, self.kfac, self.model(X)

        def kl(rows):
            return 0.5 * tf.reduce_mean(tf.gather(tf.reduce_sum((model(X) - old) ** 2, 1), rows))

        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((model(X) - Y) ** 2) / 23
            loss += PENALTY * tf.reduce_sum(model.weights[0] ** 2)
        kfac.update_factors(kfac.factor_sums(lambda: self.log_likelihood(parts[0], old)[0]))
        kfac.refresh_inverses()
        stats = kfac.apply_gradients(
            zip(tape.gradient(loss, model.weights), model.weights, strict=True)
        )
        if len(parts) == 1:
            return stats
        stats = kfac.resize_step(stats, kl(parts[1]), TARGET)
        with tf.GradientTape() as tape:
            divergence = kl(parts[1])
        kfac.correct_step(
            stats, zip(tape.gradient(divergence, model.weights), model.weights, strict=True)
        )
        return kfac.resize_step(stats, kl(parts[2]), TARGET) | {"total": kl(parts[3])}

    def state(self):
        variables = [*self.model.weights, *self.kfac.state_variables().values()]
        return [variable.numpy() for variable in variables]


def assert_same_weights(one, other):
    for a, b in zip(one.model.weights, other.model.weights, strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5)


@pytest.fixture(scope="module")
def problem():
    return Regression()


def test_a_step_in_chunks_is_the_step_by_hand_and_is_traced_once(problem):
    twin, traces = Regression(), set()
    for _ in range(2):
        loss = float(tf.reduce_sum((problem.model(X) - Y) ** 2))
        (sums, stats), expected = problem.step(), twin.step_by_hand(PARTS)
        assert_same_weights(problem, twin)
        assert (sums["weight"], float(sums["loss"])) == (23, pytest.approx(loss))
        assert float(stats["kl"] + stats["other_kl"]) == pytest.approx(
            float(expected["total"]), 1e-2
        )
        traces.add(problem.executor.trace_count())
    assert len(traces) == 1


@pytest.mark.parametrize("is_measured", [True, False])
def test_without_subsamples_the_batch_serves_for_all(is_measured):
    problem, twin = Regression(subsample=None, **{} if is_measured else {"kl": None}), Regression()
    _, stats = tf.function(problem.step, autograph=False)()
    twin.step_by_hand([ROWS] * (4 if is_measured else 1))
    assert_same_weights(problem, twin)
    assert ("kl" in stats) == is_measured


@pytest.mark.parametrize("is_one_graph", [False, True])
def test_a_step_that_is_not_wanted_changes_nothing(is_one_graph):
    limit = tf.Variable(np.inf)
    problem, twin = Regression(is_wanted=lambda sums, old: sums["loss"] < limit), Regression()
    step = tf.function(problem.step, autograph=False) if is_one_graph else problem.step
    made = step().stats
    twin.step_by_hand(PARTS)
    assert_same_weights(problem, twin)
    before = problem.state()
    limit.assign(0)
    stats = step().stats
    np.testing.assert_equal(problem.state(), before)
    assert stats.keys() == made.keys() and stats["trust_region_scale"] == stats["kl"] == 0


@pytest.mark.parametrize("error", [phases.StopRequested(2, "stop"), KeyboardInterrupt(), OSError()])
def test_a_step_that_is_stopped_between_any_two_pieces_leaves_nothing(problem, error, monkeypatch):
    before, had_moved = problem.state(), []
    for allowed in itertools.count():
        polls = iter(range(allowed))

        def poll(polls=polls):
            if next(polls, None) is None:
                had_moved.append((problem.model.weights[0].numpy() != before[0]).any())
                raise error

        monkeypatch.setattr(phases, "poll", poll)
        try:
            problem.step()
            break
        except type(error):
            np.testing.assert_equal(problem.state(), before)
    assert sum(had_moved) > 5
