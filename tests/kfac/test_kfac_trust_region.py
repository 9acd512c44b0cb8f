"""Fitting a step to the KL that it caused, on a linear model whose KL is exactly quadratic."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tfa_ext.kfac.optimizer import Kfac

DAMPING, TARGET = 0.02, 0.01
RNG = np.random.default_rng(0)
STALE = RNG.normal(0, 1, (40, 3)).astype("float32")  # what the factors saw
FRESH = RNG.normal([20, 0, -6], 1, (30, 3)).astype("float32")  # where the KL is measured
GRADIENT = np.float32([[3.0], [-1.0], [2.0]])


class Problem:
    def __init__(self, rate=1.0, momentum=0.0, constraint=None, x=FRESH):
        self.layer = tf_keras.layers.Dense(1, None, False, "zeros", kernel_constraint=constraint)
        model, self.x = tf_keras.Sequential([tf_keras.layers.Input([3]), self.layer]), x
        options = {"damping": DAMPING, "kl_clip": 2 * TARGET, "inverse_period": 1}
        self.kfac = Kfac(model, learning_rate=rate, momentum=momentum, **options)
        self.kfac.update_factors(self.kfac.factor_sums(lambda: model(STALE)[:, 0]))
        self.kfac.refresh_inverses()
        self.stats = self.kfac.apply_gradients([(GRADIENT, self.layer.kernel)])

    @property
    def step(self):
        return self.layer.kernel.numpy()[:, 0].astype("float64")

    def kl(self):
        return 0.5 * tf.reduce_mean(self.layer(self.x) ** 2)

    def correct(self):
        with tf.GradientTape() as tape:
            kl = self.kl()
        kernel = self.layer.kernel
        self.kfac.correct_step(self.stats, [(tape.gradient(kl, kernel), kernel)])

    def resize(self, kl=None):
        return self.kfac.resize_step(self.stats, self.kl() if kl is None else kl)


def test_the_correction_is_the_solve_with_the_missed_curvature_put_back():
    problem = Problem()
    known, exact = STALE.T @ STALE / 40 + DAMPING * np.eye(3), FRESH.T @ FRESH / 30
    step = problem.step
    missed = (exact - known) @ step
    expected = np.linalg.solve(known + np.outer(missed, missed) / (step @ missed), known @ step)
    problem.correct()
    np.testing.assert_allclose(problem.step, expected, rtol=1e-3)


@pytest.mark.parametrize("unseen", [[30, 0, 0], [0, 40, 9], [-20, 5, -25]])
def test_where_one_direction_was_missed_the_corrected_step_is_the_natural_gradient(unseen):
    known = STALE.T @ STALE / 40 + DAMPING * np.eye(3)
    exact = known + np.outer(unseen, unseen)
    problem = Problem(x=(3**0.5 * np.linalg.cholesky(exact).T).astype("float32"))
    expected = np.linalg.solve(exact, known @ problem.step)
    problem.correct()
    np.testing.assert_allclose(problem.step, expected, atol=1e-4)


@pytest.mark.parametrize("x", [0.5 * STALE, STALE * np.float32([4, 1, 1])])
def test_a_step_that_was_predicted_roughly_right_is_not_corrected(x):
    problem = Problem(x=x)
    step = problem.step
    problem.correct()
    assert (problem.step == step).all()


@pytest.mark.parametrize("momentum", [0.0, 0.2])
def test_the_corrected_step_meets_the_target_and_gains_more_than_a_shortened_one(momentum):
    shortened, corrected = Problem(momentum=momentum), Problem(momentum=momentum)
    assert shortened.kl() > 5 * TARGET
    corrected.correct()
    for problem in (shortened, corrected):
        assert float(problem.resize()["target_kl"]) == pytest.approx(TARGET)
        assert float(problem.kl()) == pytest.approx(TARGET, rel=1e-3)
    assert -corrected.step @ GRADIENT > 2 * -shortened.step @ GRADIENT


def test_a_step_never_grows_past_the_learning_rate():
    problem = Problem(rate=0.1, x=0.01 * STALE)
    assert problem.stats["trust_region_scale"] < 0.5
    assert float(problem.resize()["trust_region_scale"]) == pytest.approx(1.0)
    natural = np.linalg.solve(STALE.T @ STALE / 40 + DAMPING * np.eye(3), GRADIENT)[:, 0]
    np.testing.assert_allclose(problem.step, -0.1 * natural, rtol=1e-3)


def test_a_constrained_variable_is_shortened_along_the_step_that_it_took():
    problem = Problem(constraint=tf.nn.relu, x=30 * FRESH)
    step = problem.step
    assert (step == 0).any() and step.any()
    problem.resize()
    assert float(problem.kl()) == pytest.approx(TARGET, rel=1e-3)
    np.testing.assert_allclose(problem.step / problem.step.max(), step / step.max())


@pytest.mark.parametrize("kl", [np.nan, np.inf])
def test_a_step_whose_kl_is_not_finite_is_taken_back(kl):
    problem = Problem()
    assert problem.resize(kl)["skipped_steps"] == 1
    np.testing.assert_allclose(problem.step, 0, atol=1e-8)
