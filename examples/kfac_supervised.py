"""Trains a Keras classifier with K-FAC on three interleaved spirals."""

import tfa_ext  # selects Keras 2, so it comes before TensorFlow

# isort: split
import tensorflow as tf
import tf_keras

from tfa_ext.kfac.likelihoods import sampled_categorical_log_likelihood


def spirals(count: int) -> tuple[tf.Tensor, tf.Tensor]:
    labels = tf.random.uniform([count], 0, 3, tf.int32)
    radius = tf.random.uniform([count], 0.1, 2.0)
    angle = 2.094 * tf.cast(labels, tf.float32) + 4 * radius + tf.random.normal([count], 0, 0.2)
    return radius[:, None] * tf.stack([tf.cos(angle), tf.sin(angle)], 1), labels


def main() -> float:
    tf_keras.utils.set_random_seed(0)
    layers = tf_keras.layers
    model = tf_keras.Sequential(
        [layers.Input([2]), layers.Dense(64, "tanh"), layers.Dense(64, "tanh"), layers.Dense(3)]
    )
    kfac = tfa_ext.Kfac(model, kl_clip=0.02, damping=0.001)
    print(kfac.describe())

    @tf.function
    def train(points: tf.Tensor, labels: tf.Tensor) -> dict[str, tf.Tensor]:
        def losses() -> tuple[tf.Tensor, tf.Tensor]:
            logits = model(points, training=True)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
            return loss, sampled_categorical_log_likelihood(logits)

        return kfac.minimize(losses)

    for step in range(1, 201):
        stats = train(*spirals(256))
        if step % 40 == 0:
            print(f"step {step}: loss {stats['loss']:.3f}")
    points, labels = spirals(4096)
    accuracy = float((tf.argmax(model(points), 1, tf.int32) == labels).numpy().mean())
    print(f"test accuracy {accuracy:.3f}")
    return accuracy


if __name__ == "__main__":
    main()
