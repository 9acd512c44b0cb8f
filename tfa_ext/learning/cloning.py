"""Behaviour cloning of a route, where the policy does not yet succeed on it."""

import numpy as np
import tensorflow as tf
import tf_keras
from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext.compute import minibatches
from tfa_ext.compute.executor import Metrics, fetched, means, weighted_sums
from tfa_ext.errors import ConfigError
from tfa_ext.learning.model import Model
from tfa_ext.learning.on_policy_model import ActorCritic
from tfa_ext.optimizers.first_order import FirstOrder
from tfa_ext.optimizers.interface import Batch, Objective

_SETTINGS = ("train_eval.search_steps", "train_eval.route")
_STEPS, _BATCH, _LEARNING_RATE = 6, 128, 3e-4  # after each update


class Cloner:
    """Has an Adam of its own, so that it serves PPO and ACKTR alike."""

    def __init__(self, model: Model, seed: int) -> None:
        if not isinstance(model, ActorCritic) or model.is_recurrent:
            message = "Only PPO and ACKTR learn a route, and not with a recurrent policy."
            raise ConfigError(message, *_SETTINGS)
        if model.executor.replicas.is_distributed:
            raise ConfigError("A route is learnt on one device of one machine.", *_SETTINGS)
        self._model, self._rng = model, np.random.default_rng(seed)
        adam = tf_keras.optimizers.Adam(_LEARNING_RATE, epsilon=1e-5, global_clipnorm=0.5)
        self._optimizer = FirstOrder(adam, model.variables_by_output()[0], "cloning the route")
        self.state_bytes = self._optimizer.state_bytes
        self._objective = Objective(self._loss_sums)

    def learn(self, route: Trajectory, failure: np.ndarray, annealing: float) -> dict[str, float]:
        """`route` is `[1, T + 1]`. Its steps are drawn in proportion to their `failure` `[T]`."""
        executor, chances = self._model.executor, failure / failure.sum()
        self._optimizer.learning_rate_scale.assign(annealing * float(failure @ chances))
        metrics = {}
        for rows in self._rng.choice(len(chances), (_STEPS, _BATCH), p=chances):
            metrics = executor.fused(self._step, tf.constant(rows, tf.int32), route)
        self._optimizer.raise_if_failing()
        return fetched(metrics)

    def _step(self, rows: tf.Tensor, route: Trajectory) -> Metrics:
        executor = self._model.executor
        step = self._optimizer.step(executor, self._objective, Batch(rows, (route,)))
        return {"cloning_loss": executor.call(means, step.sums)["loss"]}

    def _loss_sums(self, rows: tf.Tensor, route: Trajectory) -> Metrics:
        parameters, _ = self._model.forward(rows, route, training=True)
        log_prob = self._model.actions.log_prob(parameters, minibatches.pick(route.action, rows))
        return weighted_sums({"loss": -log_prob}, tf.cast(rows >= 0, tf.float32))
