"""Which models are trained, which fall back, and what is refused."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tf_agents.networks import actor_distribution_network, value_network
from tf_agents.specs import BoundedTensorSpec

from tfa_ext.errors import ConfigError
from tfa_ext.kfac import tuning
from tfa_ext.kfac.likelihoods import sampled_gaussian_log_likelihood
from tfa_ext.kfac.optimizer import Kfac

layers = tf_keras.layers


@pytest.fixture(autouse=True)
def seed():
    tf_keras.utils.set_random_seed(0)


def sequential(shape, *stack):
    return tf_keras.Sequential([layers.Input(shape), *stack])


def assert_trains(variables, kfac, predict):
    def losses():
        outputs = tf.cast(predict(), tf.float32)
        return tf.reduce_mean((outputs - 1) ** 2), sampled_gaussian_log_likelihood(outputs)

    before = [variable.numpy() for variable in variables]
    first, last = [kfac.minimize(losses) for _ in range(2)]
    assert last["loss"] < first["loss"] and last["is_preconditioned"] == 1
    for variable, old in zip(variables, before, strict=True):
        assert (variable.numpy() != old).any(), variable.name


class Doubled(layers.Dense):
    def call(self, inputs):
        return 2 * super().call(inputs)


class Compiled(layers.Layer):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(3)

    @tf.function
    def call(self, inputs):
        return self.dense(inputs)


class Subclassed(tf_keras.Model):
    def __init__(self):
        super().__init__()
        self.torso = tf_keras.Sequential([layers.Conv2D(3, 2, activation="relu"), layers.Flatten()])
        self.head = layers.Dense(2)

    def call(self, inputs):
        return self.head(self.torso(inputs))


class NeedsTwoArguments(Subclassed):
    def call(self, inputs, gain):
        return gain * super().call(inputs)


@pytest.mark.parametrize(
    ("shape", "make_layer", "reason"),
    [
        ((4,), layers.BatchNormalization, "BatchNormalization has no Kronecker factors"),
        ((4, 2), lambda: layers.GRU(3), "GRUCell has no"),
        ((4, 2), lambda: layers.SeparableConv1D(3, 2), "SeparableConv1D has no"),
        ((4, 4, 2), lambda: layers.Conv2DTranspose(3, 2), "overrides the computation of Conv2D"),
        ((4,), lambda: Doubled(3), "Doubled overrides the computation of Dense"),
        ((4,), Compiled, "nested graph"),
    ],
)
def test_other_layers_train_by_an_announced_fallback(shape, make_layer, reason, capsys):
    model = sequential(shape, make_layer(), layers.Flatten(), layers.Dense(2))
    kfac = Kfac(model, inverse_period=1)
    kfac.settle(tuning.NATURAL)  # as its first step does
    assert reason in kfac.describe() and reason in capsys.readouterr().err
    x = np.random.uniform(0, 2.9, (9, *shape)).astype("float32")
    assert_trains(model.trainable_variables, kfac, lambda: model(x, training=True))


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"groups": 2}, "grouped"), ({"data_format": "channels_first"}, "channels_first")],
)
def test_unusual_convolutions_fall_back(options, reason):
    assert reason in Kfac(sequential((4, 4, 4), layers.Conv2D(2, 2, **options))).describe()


def test_shared_kernel_falls_back():
    first, second = layers.Dense(3), layers.Dense(3)
    model = sequential((3,), first, second)
    second.kernel = first.kernel
    kfac = Kfac(model, inverse_period=1)
    assert kfac.describe().count("weights shared between layers") == 3
    assert_trains(model.trainable_variables, kfac, lambda: model(tf.eye(3)))


def test_frozen_layers_constraints_and_float64():
    frozen = layers.Dense(3, trainable=False)
    bounded = layers.Dense(2, kernel_constraint=tf.nn.relu, dtype="float64")
    model = sequential((3,), frozen, bounded)
    bounded.kernel.assign(tf.abs(bounded.kernel) * [1, 0])
    before = frozen.kernel.numpy()
    assert_trains(bounded.weights, Kfac(model, inverse_period=1), lambda: model(tf.eye(3)))
    assert (frozen.kernel.numpy() == before).all() and (bounded.kernel.numpy() >= 0).all()


def test_nested_subclassed_model_finds_its_map():
    model, x = Subclassed(), tf.random.normal([8, 5, 6, 2])
    model(x)
    kfac = Kfac(model, max_factor_width=20, inverse_period=1)
    assert "Kronecker 20 x 3" in kfac.describe()
    assert_trains(model.trainable_variables, kfac, lambda: model(x))


def test_model_that_cannot_be_traced_says_so_and_trains():
    model, x = NeedsTwoArguments(), tf.random.normal([8, 5, 6, 2])
    model(x, 2.0)
    kfac = Kfac(model, max_factor_width=20, inverse_period=1)
    assert "could not be traced" in kfac.describe() and "block-diagonal" in kfac.describe()
    assert_trains(model.trainable_variables, kfac, lambda: model(x, 2.0))


def test_a_model_that_branches_on_a_tensor_is_still_traced():
    class Branching(Subclassed):
        def call(self, x):
            if tf.reduce_sum(x) > 0:
                x = -x
            return Subclassed.call(self, x)

    model = Branching()
    model(tf.zeros([2, 5, 6, 2]))
    assert "Kronecker 20 x 3" in Kfac(model, max_factor_width=20).describe()


def test_input_spec():
    model = Subclassed()
    model(tf.zeros([1, 5, 6, 2]))
    spec = tf.TensorSpec([6, 5, 2])
    assert "Kronecker 4 x 5 x 3" in Kfac(model, max_factor_width=9).describe()
    assert "Kronecker 5 x 4 x 3" in Kfac(model, max_factor_width=9, input_spec=spec).describe()
    with pytest.raises(ConfigError, match="Kfac.input_spec"):
        Kfac(model, input_spec=tf.TensorSpec([3]))


def test_stock_tf_agents_networks():
    spec = tf.TensorSpec([5, 6, 2])
    sizes = {"conv_layer_params": [(3, 2, 1)], "fc_layer_params": [4]}
    action_spec = BoundedTensorSpec([2], tf.float32, -1, 1)
    actor = actor_distribution_network.ActorDistributionNetwork(spec, action_spec, **sizes)
    critic = value_network.ValueNetwork(spec, **sizes)
    actor.create_variables()
    critic.create_variables()
    kfac = Kfac([actor, critic], max_factor_width=20, inverse_period=1)
    assert kfac.describe().count("Kronecker 20 x 3") == 2 and "fallback" not in kfac.describe()
    x = tf.random.normal([8, 5, 6, 2])

    def predict():
        policy, _ = actor(x, step_type=(), network_state=())
        return tf.concat([policy.mean(), policy.stddev(), critic(x)[0][:, None]], 1)

    assert_trains(actor.trainable_variables + critic.trainable_variables, kfac, predict)


def test_large_frames_need_little_memory():
    model = sequential(
        (224, 240, 3),
        *(layers.Conv2D(*sizes) for sizes in [(32, 8, 4), (64, 4, 2), (64, 3, 1)]),
        layers.Flatten(),
        layers.Dense(130),
    )
    kfac = Kfac(model)
    assert "Kronecker 624 x 64" in kfac.describe()
    assert kfac.state_bytes < 4 * model.count_params() + 12 * 2**20
    held = sum(v.numpy().nbytes for v in kfac.state_variables().values())
    assert kfac.state_bytes == pytest.approx(held, abs=1024)
    assert kfac.workspace_bytes(9) - kfac.workspace_bytes(8) > 4 * 224 * 240 * 3


def test_factors_that_cannot_fit_are_refused_before_allocation():
    with pytest.raises(ConfigError, match="K-FAC would take") as refusal:
        Kfac(sequential((10**6,), layers.Dense(1)), max_factor_width=10**6)
    assert refusal.value.settings == ("Kfac.max_factor_width",)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("learning_rate", "fast"),
        ("damping", 0),
        ("kl_clip", float("nan")),
        ("momentum", 1),
        ("factor_decay", -0.1),
        ("inverse_period", 0),
        ("max_factor_width", 2.5),
        ("weight_decay", -1),
        ("clipnorm", 0),
        ("use_ema", "False"),
    ],
)
def test_bad_settings_are_refused_by_name(name, value):
    with pytest.raises(ConfigError, match=f"Kfac.{name}"):
        Kfac([tf.Variable(1.0)], **{name: value})


def test_a_keyword_that_does_not_exist_is_refused():
    for keyword, fix in [("wide_input", "Kronecker product"), ("dampng", "docs/kfac.md")]:
        with pytest.raises(ConfigError, match=f"takes no {keyword}.*{fix}"):
            Kfac([tf.Variable(1.0)], **{keyword: 1})


def test_a_function_that_branches_on_a_tensor_is_rewritten_for_minimize():
    weight = tf.Variable(2.0)
    kfac = Kfac([weight], scaling="adam")

    def loss():
        if weight > 0:
            return weight**2
        return -weight

    assert tf.function(lambda: kfac.minimize(loss))()["loss"] == 4 > weight**2


def test_bad_models_are_refused():
    keras_3_model = type("Sequential", (), {"__module__": "keras.src.models.sequential"})()
    for model, message in [
        (Subclassed(), "not built"),
        (keras_3_model, "Keras 3"),
        ("model", "Kfac.model"),
        (sequential((3,), layers.ReLU()), "no trainable variables"),
        ([tf.Variable(1)], "int32"),
    ]:
        with pytest.raises(ConfigError, match=message):
            Kfac(model)


def test_misuse_is_refused():
    model, x = sequential((3,), layers.Dense(2, name="only")), tf.eye(3)
    kfac, outside = Kfac(model), model(x)
    kernel, bias = model.weights
    for misuse, message in [
        (lambda: kfac.minimize(lambda: tf.reduce_sum(model(x))), "must return"),
        (lambda: kfac.factor_sums(lambda: tf.reduce_sum(model(x))), "per sample"),
        (lambda: kfac.factor_sums(lambda: outside[:, 0]), "depends on none"),
        (lambda: kfac.factor_sums(lambda: tf.function(model)(x)[:, 0]), "calls of layer only"),
        (lambda: kfac.apply_gradients([(kernel, kernel), (None, bias)]), "no gradient for only/b"),
        (lambda: kfac.apply_gradients([(1.0, tf.Variable(1.0, name="stray"))]), "stray"),
    ]:
        with pytest.raises(ConfigError, match=message):
            misuse()


def test_supervised_example_learns():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/kfac_supervised.py"))
    assert example["main"]() > 0.95
