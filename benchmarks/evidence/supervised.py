"""Three small models, with real data that they cannot overfit within their budgets."""

import gzip
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tfa_ext  # noqa: F401

# isort: split
import tensorflow as tf
import tf_keras

layers, losses = tf_keras.layers, tf_keras.losses
Pair = tuple[np.ndarray, np.ndarray]
_CONTEXT, _WIDTH = 48, 64
_HELD_OUT = 2000


class Problem(NamedTuple):
    model: Callable[[], tf_keras.Model]
    loss: Any
    data: Callable[[Path], tuple[Pair, Pair]]  # for training and for validation
    batch_size: int
    steps: int


def clothes(folder: Path) -> tuple[Pair, Pair]:
    """Fashion-MNIST (Xiao, Rasul and Vollgraf 2017)."""

    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)

    def part(name: str, count: int | None = None) -> Pair:
        images = read(f"{name}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28, 1)
        return images[:count] / np.float32(255), read(f"{name}-labels-idx1-ubyte.gz", 8)[:count]

    return part("train"), part("t10k", _HELD_OUT)


def small_clothes(folder: Path) -> tuple[Pair, Pair]:
    rows = [x.reshape(-1, 14, 2, 14, 2).mean((2, 4)).reshape(-1, 196) for x, _ in clothes(folder)]
    return (rows[0], rows[0]), (rows[1], rows[1])


def python_source(_: Path) -> tuple[Pair, Pair]:
    """The top-level modules of Python's standard library, as runs of bytes that do not overlap."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = np.minimum(np.frombuffer(b"".join(map(Path.read_bytes, files)), np.uint8), 127)
    rows = text[: len(text) - len(text) % (_CONTEXT + 1)].reshape(-1, _CONTEXT + 1).astype(np.int32)
    training, held_out = np.split(np.random.default_rng(0).permutation(rows), [-256])
    return (training[:, :-1], training[:, 1:]), (held_out[:, :-1], held_out[:, 1:])


def autoencoder() -> tf_keras.Model:
    sizes = (128, 64, 32, 10, 32, 64, 128, 196)
    stack = [layers.Dense(size, None if size in (10, 196) else "tanh") for size in sizes]
    return tf_keras.Sequential([layers.Input([196]), *stack])


def classifier() -> tf_keras.Model:
    convolutions = [layers.Conv2D(filters, 3, 2, activation="relu") for filters in (16, 32, 32)]
    head = [layers.Flatten(), layers.Dense(64, "relu"), layers.Dense(10)]
    return tf_keras.Sequential([layers.Input([28, 28, 1]), *convolutions, *head])


class _Positions(layers.Layer):
    def build(self, shape: tf.TensorShape) -> None:
        self.table = self.add_weight("table", shape[1:], initializer="uniform")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return x + self.table


def transformer() -> tf_keras.Model:
    tokens = layers.Input([_CONTEXT], dtype="int32")
    x = _Positions()(layers.Embedding(128, _WIDTH)(tokens))
    for _ in range(2):
        normed = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(4, _WIDTH // 4)(normed, normed, use_causal_mask=True)
        x += layers.Dense(_WIDTH)(layers.Dense(2 * _WIDTH, "relu")(layers.LayerNormalization()(x)))
    return tf_keras.Model(tokens, layers.Dense(128)(layers.LayerNormalization()(x)))


_CLASSES = losses.SparseCategoricalCrossentropy(from_logits=True)
PROBLEMS = {
    "Autoencoder": Problem(
        autoencoder, losses.BinaryCrossentropy(from_logits=True), small_clothes, 500, 4000
    ),
    "Convolutions": Problem(classifier, _CLASSES, clothes, 256, 1200),
    "Transformer": Problem(transformer, _CLASSES, python_source, 32, 1000),
}
