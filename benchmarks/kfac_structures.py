"""Compares how fast a conv net learns with a full factor and a Kronecker product for a wide layer.

The task is generated: an image shows a ball with a fainter trail, a paddle and noise. The label is
which of eight bands, relative to the paddle, the ball reaches two frames later. Every batch is
new, so the training loss is a test loss. Both see the same weights and batches.

    python benchmarks/kfac_structures.py
"""

import tfa_ext  # noqa: F401  (selects Keras 2, so it comes before TensorFlow)

# isort: split
import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

from tfa_ext.kfac.likelihoods import sampled_categorical_log_likelihood
from tfa_ext.kfac.optimizer import Kfac

SIZE, BATCH, CLASSES = 28, 128, 8
STRUCTURES = {"full": 2048, "kronecker": 256}  # by their max_factor_width


def make_batch(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    y, x, paddle = rng.uniform(4, SIZE - 4, (3, BATCH, 1, 1))
    dy, dx = rng.uniform(-3, 3, (2, BATCH, 1, 1))
    rows, columns = np.mgrid[:SIZE, :SIZE]

    def blob(row: Any, column: Any, height: float) -> np.ndarray:
        return np.exp(-(((rows - row) / height) ** 2) - (columns - column) ** 2)

    images = blob(y, x, 1) + 0.5 * blob(y - dy, x - dx, 1) + blob(paddle, 2, 3)
    images = 4 * images + rng.normal(0.3, 0.05, images.shape)
    labels = np.clip((y + 2 * dy - paddle) // 4 + CLASSES // 2, 0, CLASSES - 1)
    return images[..., None].astype("float32"), labels.ravel().astype("int32")


def train(width: int, seed: int, batches: list[Any]) -> np.ndarray:
    """Returns the loss at each update."""
    tf_keras.utils.set_random_seed(seed)
    layers = tf_keras.layers
    model = tf_keras.Sequential(
        [
            layers.Input([SIZE, SIZE, 1]),
            layers.Conv2D(16, 4, 2, activation="relu"),
            layers.Conv2D(32, 3, 2, activation="relu"),
            layers.Flatten(),  # 6 x 6 x 32
            layers.Dense(256, "relu"),
            layers.Dense(CLASSES),
        ]
    )
    kfac = Kfac(model, inverse_period=20, kl_clip=0.02, damping=0.001, max_factor_width=width)

    @tf.function
    def update(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        def losses() -> tuple[tf.Tensor, tf.Tensor]:
            logits = model(images)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
            return loss, sampled_categorical_log_likelihood(logits)

        return kfac.minimize(losses)["loss"]

    return np.array([update(*batch) for batch in batches], "float64")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--updates", type=int, default=160)
    default_output = Path(__file__).parent / "results/kfac_structures.json"
    parser.add_argument("--output", type=Path, default=default_output)
    flags = parser.parse_args()
    results: dict[str, Any] = {name: {"mean_loss": [], "final_loss": []} for name in STRUCTURES}
    for seed in range(flags.seeds):
        rng = np.random.default_rng(seed)
        batches = [make_batch(rng) for _ in range(flags.updates)]
        for name, width in STRUCTURES.items():
            losses = train(width, seed, batches)
            results[name]["mean_loss"].append(round(losses.mean(), 3))
            results[name]["final_loss"].append(round(losses[-20:].mean(), 3))
            print(f"seed {seed}, {name}: mean {losses.mean():.3f}, final {losses[-20:].mean():.3f}")
    report = {
        "seeds": list(range(flags.seeds)),
        "updates": flags.updates,
        "tensorflow": tf.__version__,
        "results": results,
    }
    flags.output.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
