"""ACKTR's critic: steps of its own on each rollout, in a trust region of its own."""

import math
from collections.abc import Callable

import tensorflow as tf
from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext.compute import minibatches
from tfa_ext.compute.executor import Metrics, dim, weighted_sums
from tfa_ext.compute.random_stream import RandomStream
from tfa_ext.kfac.choice import kfac_for_part
from tfa_ext.learning import losses
from tfa_ext.learning.on_policy_model import ActorCritic
from tfa_ext.learning.targets import Targets
from tfa_ext.optimizers.epochs import Epochs
from tfa_ext.optimizers.interface import Objective

MINIBATCHES = 8
VALUE_KL = 0.4  # at 0.5, the values would have moved as far as they were from their returns
HOLD = 1.0  # the weight of the policy's KL beside the critic's loss
POLICYS_SHARE = 0.7  # of the target, where the critic's steps move the policy too
_TERMS = ("loss", "value_kl", "kl")


class Critic:
    """It counts as a Gaussian as wide as its errors, so the rewards' units do not matter.

    Where it shares layers with the policy, its loss also holds the policy in place, and its steps
    end once the policy is `target_kl` from the one that collected the rollout.
    """

    def __init__(
        self,
        model: ActorCritic,
        epochs: int | None,
        rate: float,
        target_kl: Callable[[], tf.Tensor],
        random: RandomStream,
    ) -> None:
        self._model, self._target_kl, self._random = model, target_kl, random
        of_policy, of_values = model.variables_by_output()
        self.moves_policy = not set(map(id, of_policy)).isdisjoint(map(id, of_values))
        self._count = epochs or (2 if self.moves_policy else 4)  # shared layers cost more
        self.policys_share = POLICYS_SHARE if self.moves_policy else 1.0
        self.optimizer = kfac_for_part(model.network, rate, of_values)
        objective = Objective(self._loss_sums, model.penalties, self._is_near)
        self._epochs = Epochs(model.executor, self.optimizer, objective, _TERMS, self._shuffle)

    def learn(self, experience: Trajectory, targets: Targets) -> Metrics:
        self._epochs.prepare()
        return self._model.executor.fused(self._learn, experience, targets)

    def _learn(self, experience: Trajectory, targets: Targets) -> Metrics:
        executor, held = self._model.executor, experience.policy_info["parameters"]
        if self.moves_policy:
            rows = executor.call(self._model.every_row, experience.step_type)
            held = executor.map(self._parameters, rows, experience)
            held = executor.call(
                _by_row, held, experience.step_type, self._model.actions.num_parameters
            )
        errors = executor.replicas.sum_over_workers(executor.call(_errors, experience, targets))
        count = MINIBATCHES
        if self._model.is_recurrent:
            count = math.gcd(count, experience.step_type.shape[0] or 1)
        found = self._epochs.run(self._count, count, experience, targets, held, errors)
        return {"value_kl": found["value_kl"], "critic_steps": found["gradient_steps"]}

    def _parameters(self, rows: tf.Tensor, experience: Trajectory) -> tf.Tensor:
        parameters, _ = self._model.forward(rows, experience, training=False)
        return tf.reshape(parameters, [dim(rows, 0), -1])

    def _loss_sums(
        self,
        rows: tf.Tensor,
        experience: Trajectory,
        targets: Targets,
        held: tf.Tensor,
        errors: Metrics,
        _: tf.Tensor,
    ) -> Metrics:
        parameters, values = self._model.forward(rows, experience, training=True)
        old, returns, held = minibatches.pick((experience.policy_info, targets.returns, held), rows)
        scale = 0.5 * tf.math.divide_no_nan(errors["weight"], errors["squares"])
        loss = scale * losses.value_error(values, returns)
        terms = {"value_kl": scale * losses.value_error(values, old["values"])}
        if self.moves_policy:
            loss += HOLD * self._model.actions.kl(held, parameters)
            terms["kl"] = self._model.actions.kl(old["parameters"], parameters)
        terms = {"kl": tf.zeros_like(loss), "loss": loss} | terms
        return weighted_sums(terms, minibatches.pick_weights(targets.weights, rows))

    def _is_near(self, sums: Metrics, *data: tf.Tensor) -> tf.Tensor:
        """The first step is always made, or one noisy minibatch could starve the critic."""
        limits = {"value_kl": VALUE_KL, "kl": self._target_kl()}
        is_far = [sums[name] > limit * sums["weight"] for name, limit in limits.items()]
        return ~tf.reduce_any(is_far) | (data[-1] == 0)

    def _shuffle(self, step_type: tf.Tensor, count: int) -> tf.Tensor:
        return self._model.shuffled(step_type, self._random.next_seed(), count)


def _by_row(parameters: tf.Tensor, step_type: tf.Tensor, size: int) -> tf.Tensor:
    shape = [dim(step_type, 0), dim(step_type, 1) - 1, size]
    return minibatches.with_bootstrap_column(tf.reshape(parameters, shape))


def _errors(experience: Trajectory, targets: Targets) -> Metrics:
    squares = tf.reduce_sum(tf.square(targets.returns - experience.policy_info["values"]), -1)
    return weighted_sums({"squares": tf.reshape(squares, [-1])}, tf.reshape(targets.weights, [-1]))
