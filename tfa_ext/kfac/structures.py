"""The ways a second-moment matrix is stored, and the damped solve in its eigenbasis.

A structure holds no state. It says which symmetric matrices stand for the second moment of a
vector, and how their eigenvectors rotate the rows of a gradient.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf

Shape = tuple[int, ...]


@dataclass(frozen=True)
class BlockDiagonal:
    """`count` equal blocks along the diagonal, the last padded with zeros. One block is exact."""

    width: int
    count: int = 1

    @property
    def size(self) -> int:
        return -(-self.width // self.count)

    @property
    def shapes(self) -> list[Shape]:
        square = (self.size, self.size)
        return [square if self.count == 1 else (self.count, *square)]

    def __str__(self) -> str:
        if self.count == 1:
            return f"full {self.width}"
        return f"block-diagonal {self.count} x {self.size}"

    def moments(self, rows: tf.Tensor) -> list[tf.Tensor]:
        """Sums the outer products of `rows` [M, width]."""
        if self.count == 1:
            return [tf.matmul(rows, rows, transpose_a=True)]
        blocks = self._split(tf.transpose(rows))
        return [tf.matmul(blocks, blocks, transpose_b=True)]

    def spectrum(self, values: Sequence[tf.Tensor]) -> tf.Tensor:
        """Returns one eigenvalue per row of a rotated matrix, as a column."""
        return tf.reshape(values[0], [-1, 1])

    def rotate(self, vectors: Sequence[tf.Tensor], matrix: tf.Tensor) -> tf.Tensor:
        """Expresses the rows of `matrix` [width, K] in the eigenbasis."""
        if self.count == 1:
            return tf.matmul(vectors[0], matrix, transpose_a=True)
        rotated = tf.matmul(vectors[0], self._split(matrix), transpose_a=True)
        return tf.reshape(rotated, [self.count * self.size, -1])

    def unrotate(self, vectors: Sequence[tf.Tensor], matrix: tf.Tensor) -> tf.Tensor:
        """Undoes `rotate`."""
        if self.count == 1:
            return tf.matmul(vectors[0], matrix)
        blocks = tf.matmul(vectors[0], tf.reshape(matrix, [self.count, self.size, -1]))
        return tf.reshape(blocks, [self.count * self.size, -1])[: self.width]

    def _split(self, matrix: tf.Tensor) -> tf.Tensor:
        padded = tf.pad(matrix, [[0, self.count * self.size - matrix.shape[0]], [0, 0]])
        return tf.reshape(padded, [self.count, self.size, tf.shape(matrix)[1]])


@dataclass(frozen=True)
class Kronecker:
    """One matrix per axis of a flattened map: its partial traces, scaled to keep the trace."""

    dims: Shape

    @property
    def width(self) -> int:
        return math.prod(self.dims)

    @property
    def shapes(self) -> list[Shape]:
        return [(dim, dim) for dim in self.dims]

    def __str__(self) -> str:
        return "Kronecker " + " x ".join(map(str, self.dims))

    def moments(self, rows: tf.Tensor) -> list[tf.Tensor]:
        """Sums the partial traces of the outer products of `rows` [M, width]."""
        traces = []
        for axis, dim in enumerate(self.dims):
            after = math.prod(self.dims[axis + 1 :])
            fibres = rows
            if after > 1:
                fibres = tf.transpose(tf.reshape(rows, [-1, dim, after]), [0, 2, 1])
            fibres = tf.reshape(fibres, [-1, dim])
            traces.append(tf.matmul(fibres, fibres, transpose_a=True))
        return traces

    def spectrum(self, values: Sequence[tf.Tensor]) -> tf.Tensor:
        """Returns one eigenvalue per row of a rotated matrix, as a column."""
        column = tf.reshape(values[0], [-1, 1])
        for axis_values in values[1:]:
            shares = tf.math.divide_no_nan(axis_values, tf.reduce_sum(axis_values))
            column = tf.reshape(column * shares, [-1, 1])
        return column

    def rotate(self, vectors: Sequence[tf.Tensor], matrix: tf.Tensor) -> tf.Tensor:
        """Expresses the rows of `matrix` [width, K] in the eigenbasis."""
        return self.unrotate([tf.transpose(basis) for basis in vectors], matrix)

    def unrotate(self, vectors: Sequence[tf.Tensor], matrix: tf.Tensor) -> tf.Tensor:
        """Undoes `rotate`."""
        for axis, (dim, basis) in enumerate(zip(self.dims, vectors, strict=True)):
            leading = [math.prod(self.dims[:axis])] if axis else []
            matrix = tf.matmul(basis, tf.reshape(matrix, [*leading, dim, -1]))
        return tf.reshape(matrix, [self.width, -1])


Structure = BlockDiagonal | Kronecker


def decompose(matrices: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the eigenvalues (ascending, none negative) and eigenvectors of finite matrices.

    The solver raises when it does not converge, and a graph cannot catch that. So it is given each
    matrix scaled to a mean eigenvalue near 1 and shifted by 1, which has the same eigenvectors and
    is never singular, tiny or huge.
    """
    width = matrices.shape[-1]
    scale = tf.reduce_sum(tf.abs(tf.linalg.diag_part(matrices)) / width, -1, keepdims=True)
    scale = tf.maximum(scale, 1e-30)
    # No entry of a second moment exceeds its trace. Rounding after centring can break that.
    scaled = tf.clip_by_value(matrices / scale[..., None], -2.0 * width, 2.0 * width)
    values, vectors = tf.linalg.eigh(scaled + tf.eye(width))
    return tf.maximum(values - 1.0, 0.0) * scale, vectors


def solve_with_mean(
    pieces: Sequence[tf.Tensor],
    spectra: Sequence[tf.Tensor],
    means: Sequence[tf.Tensor],
    output_values: tf.Tensor,
    damping: float,
) -> list[tf.Tensor]:
    """Solves (b·(diag(spectrum) + mean·meanᵀ) + damping)·x = column, by Sherman-Morrison.

    Args:
      pieces: The right-hand side [rows, K], cut into runs of rows.
      spectra: The diagonal [rows, 1], cut alike.
      means: The mean [rows, 1], cut alike.
      output_values: b, one for each column [1, K] or one for all [1, 1].
      damping: Added to every eigenvalue.
    """
    gains = [1.0 / (spectrum * output_values + damping) for spectrum in spectra]
    solved = [gain * piece for gain, piece in zip(gains, pieces, strict=True)]
    solved_means = [gain * mean for gain, mean in zip(gains, means, strict=True)]

    def dot_mean(columns: Sequence[tf.Tensor]) -> tf.Tensor:
        pairs = zip(means, columns, strict=True)
        return tf.add_n([tf.matmul(mean, column, transpose_a=True) for mean, column in pairs])

    excess = output_values * dot_mean(solved) / (1.0 + output_values * dot_mean(solved_means))
    return [x - mean * excess for x, mean in zip(solved, solved_means, strict=True)]
