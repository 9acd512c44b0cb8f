"""Stores small models with `Kfac`. Run it with a release's code, and give it a folder.

Beside each `.keras` file is an `.npz` with its predictions, its optimiser's state, and its weights
after one more step. One model is also stored as an `.h5` file and as a TensorFlow checkpoint.
"""

import sys
from pathlib import Path

import numpy as np

import tfa_ext

# isort: split
import tensorflow as tf
import tf_keras

FORMAT_3 = Path(__file__).with_name("format_3")
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(24, 3, 4, 2)).astype("f4"), RNG.normal(size=(24, 2)).astype("f4")
WIDTH = 8  # so that the dense layer's 18 inputs are wide
BLOCKS = {"wide_input": "block_diagonal"}
MODELS = {
    "adam": {},
    "natural": {"learning_rate": 0.5},  # the rate chose the scaling
    "adam_blocks": BLOCKS,
    "natural_blocks": BLOCKS | {"kl_clip": 0.01},
    "adam_tuned": {"nesterov": False, "patches_per_sample": 2},
    "natural_tuned": {"kl_clip": 0.01, "wide_output_rank": None},
}


def make_model():
    tf_keras.utils.set_random_seed(0)
    layers = tf_keras.layers
    stack = [layers.Conv2D(3, 2, activation="tanh"), layers.Flatten(), layers.Dense(2)]
    return tf_keras.Sequential([layers.Input(X.shape[1:]), *stack])


def store(folder):
    for name, options in MODELS.items():
        model = make_model()
        kfac = tfa_ext.Kfac(model, max_factor_width=WIDTH, inverse_period=2, **options)
        model.compile(kfac, "mse", run_eagerly=True)
        model.optimizer.learning_rate = model.optimizer.learning_rate / 2
        model.fit(X, Y, 8, verbose=0)
        model.save(folder / f"{name}.keras")
        if name == "natural_blocks":
            model.save(folder / f"{name}.h5")
            tf.train.Checkpoint(model=model, kfac=kfac).write(str(folder / name))
        arrays = {f"kfac/{key}": x.numpy() for key, x in kfac.state_variables().items()}
        arrays["predictions"] = model(X).numpy()
        model.train_on_batch(X, Y)
        arrays["next"] = np.concatenate([each.ravel() for each in model.get_weights()])
        np.savez_compressed(folder / f"{name}.npz", **arrays)


if __name__ == "__main__":
    store(Path(sys.argv[1]))
