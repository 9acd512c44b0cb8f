"""The blocks of the Fisher matrix: one per layer with Kronecker factors, one per other variable.

Blocks hold no state. They read the optimiser's variables, whose names start with their `key`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf
import tf_keras

from tfa_ext.kfac.capture import Call
from tfa_ext.kfac.patches import sample_patches
from tfa_ext.kfac.structures import BlockDiagonal, Shape, Structure, solve_with_mean

State = Mapping[str, tf.Variable]


class Samples(NamedTuple):
    """The samples of one chunk."""

    size: tf.Tensor  # N
    kept: tf.Tensor | None  # indices of the samples that count; None for all
    count: tf.Tensor  # how many count, float32
    seeds: tf.Tensor  # [N]
    mask: tf.Tensor | None = None  # [N], 0 or 1: in the place of `kept`, it keeps shapes fixed

    def select(self, tensor: tf.Tensor, width: int, dtype: tf.DType = tf.float32) -> tf.Tensor:
        """Returns the rows [M, width] that belong to the samples that count."""
        if isinstance(tensor, tf.SparseTensor):
            tensor = tf.sparse.to_dense(tensor, validate_indices=False)
        if self.kept is not None:
            per_sample = tf.size(tensor) // tf.maximum(self.size, 1)
            tensor = tf.gather(tf.reshape(tensor, [self.size, per_sample]), self.kept)
        return tf.cast(tf.reshape(tensor, [-1, width]), dtype)

    def masked(self, rows: tf.Tensor) -> tf.Tensor:
        """`rows` [M, width] of one call, with zeros for the samples that the mask leaves out."""
        if self.mask is None:
            return rows
        by_sample = tf.reshape(rows, [self.size, -1, rows.shape[-1]])
        return tf.reshape(by_sample * self.mask[:, None, None], [-1, rows.shape[-1]])

    def share(self, rows: tf.Tensor) -> tf.Tensor:
        """The part of a sample that each of `rows` stands for."""
        count = self.count if self.mask is None else tf.cast(self.size, tf.float32)
        return count / tf.maximum(tf.cast(tf.shape(rows)[0], tf.float32), 1.0)


@dataclass(eq=False)
class LayerBlock:
    """F ≈ A ⊗ G for the kernel and bias of a dense or convolutional layer.

    A is the second moment of an input row (or patch) with a 1 appended for the bias, averaged over
    a sample's positions and calls. G is that of the pre-activation's derivative, summed over them.

    When the input is wide, A = covariance + mean·meanᵀ. Only the covariance is approximated, by
    `inputs` along its diagonal; the mean, which dominates after a ReLU, is kept exactly.
    """

    key: str
    layer: tf_keras.layers.Layer
    inputs: Sequence[Structure]
    output: BlockDiagonal
    is_wide: bool
    output_rank: int | None  # G's other eigenvalues are replaced by their mean
    floats_per_sample: int  # in the layer's inputs and outputs
    is_centred: bool = True  # off, a wide input's eigenvectors are those of A, mean included

    @property
    def name(self) -> str:
        return self.layer.name

    @property
    def variables(self) -> list[tf.Variable]:
        return [self.layer.kernel, self.layer.bias] if self.layer.use_bias else [self.layer.kernel]

    @property
    def matrix_shapes(self) -> dict[str, Shape]:
        """The factors that are decomposed."""
        shapes: dict[str, Shape] = {}
        for part, structure in enumerate(self.inputs):
            shapes.update(zip(self.input_names(part), structure.shapes, strict=True))
        return {**shapes, f"{self.key}/output": self.output.shapes[0]}

    @property
    def factor_shapes(self) -> dict[str, Shape]:
        """Everything that is summed over samples."""
        mean = {f"{self.key}/mean": (1, self._input_width)} if self.is_wide else {}
        return {**self.matrix_shapes, **mean}

    def __str__(self) -> str:
        inputs = " + ".join(map(str, self.inputs)) + " + mean" * (self.is_wide and self.is_centred)
        rank = f" (top {self.output_rank} directions)" if self.output_rank else ""
        return f"input {inputs}, output {self.output}{rank}"

    def sums(
        self, calls: Sequence[Call], derivatives: Sequence[tf.Tensor], samples: Samples
    ) -> dict[str, tf.Tensor]:
        """Sums the factors over `samples`, given each call's pre-activation derivatives."""
        parts = [self._input_rows(call, samples) for call in calls]
        if self.layer.use_bias and not self.is_wide:
            parts = [tf.pad(part, [[0, 0], [0, 1]], constant_values=1.0) for part in parts]
        rows = _concat(list(map(samples.masked, parts)), 0)
        share, sums = samples.share(rows), {}
        if self.is_wide:
            sums[f"{self.key}/mean"] = tf.reduce_sum(rows, 0, keepdims=True) * share
        sums.update({name: total * share for name, total in self._input_moments(rows).items()})
        return sums | self._output_sums(derivatives, samples)

    def _output_sums(
        self, derivatives: Sequence[tf.Tensor], samples: Samples
    ) -> dict[str, tf.Tensor]:
        outputs = _concat([samples.select(delta, self.output.width) for delta in derivatives], 0)
        return {f"{self.key}/output": self.output.moments(outputs)[0]}

    def matrix(self, state: State, name: str) -> tf.Tensor:
        """Returns what is decomposed for the factor `name`."""
        if self.is_wide and self.is_centred and name != f"{self.key}/output":
            return state[name] - self._input_moments(state[f"{self.key}/mean"])[name]
        return tf.convert_to_tensor(state[name])

    def precondition(
        self, state: State, gradients: Sequence[tf.Tensor], damping: float
    ) -> list[tf.Tensor]:
        """Returns (A ⊗ G + damping)⁻¹ times the gradients of `variables`."""
        matrices = [tf.reshape(gradient, [-1, self.output.width]) for gradient in gradients]
        solve = self._solve_wide if self.is_wide else self._solve_narrow
        pairs = zip(solve(state, matrices, damping), gradients, strict=True)
        return [tf.reshape(solved, gradient.shape) for solved, gradient in pairs]

    def _solve_narrow(
        self, state: State, matrices: list[tf.Tensor], damping: float
    ) -> list[tf.Tensor]:
        (structure,) = self.inputs
        values, vectors = _eigen(state, self.input_names(0))
        output_values, output_vectors = _eigen(state, [f"{self.key}/output"])
        rotated = structure.rotate(vectors, _concat(matrices, 0))
        rotated = self._rotate_columns(output_vectors, rotated)
        rotated /= structure.spectrum(values) * tf.reshape(output_values[0], [1, -1]) + damping
        solved = structure.unrotate(vectors, self._unrotate_columns(output_vectors, rotated))
        return _split(solved, [matrix.shape[0] for matrix in matrices], 0)

    def _solve_wide(
        self, state: State, matrices: list[tf.Tensor], damping: float
    ) -> list[tf.Tensor]:
        widths = [structure.width for structure in self.inputs]
        kernel_runs = _split(matrices[0], widths, 0)
        mean_runs = _split(tf.reshape(state[f"{self.key}/mean"], [-1, 1]), widths, 0)
        pieces, spectra, means, bases = [], [], [], []
        for part, structure in enumerate(self.inputs):
            values, vectors = _eigen(state, self.input_names(part))
            pieces.append(structure.rotate(vectors, kernel_runs[part]))
            means.append(structure.rotate(vectors, mean_runs[part]))
            spectra.append(structure.spectrum(values))
            bases.append(vectors)
        if self.layer.use_bias:  # an input with mean 1 and no variance
            pieces.append(matrices[1])
            means.append(tf.ones([1, 1]))
            spectra.append(tf.zeros([1, 1]))

        def solve(columns: list[tf.Tensor], values: tf.Tensor) -> list[tf.Tensor]:
            return solve_with_mean(columns, spectra, means, tf.reshape(values, [1, -1]), damping)

        (values,), vectors = _eigen(state, [f"{self.key}/output"])
        if self.output_rank is None:
            solved = solve([self._rotate_columns(vectors, piece) for piece in pieces], values)
            solved = [self._unrotate_columns(vectors, piece) for piece in solved]
        else:
            # Solve as if every direction had the mean of the rest, then correct the top ones.
            cut = self.output.width - self.output_rank
            top, rest = vectors[0][:, cut:], tf.reduce_mean(values[:cut])
            tops = [tf.matmul(piece, top) for piece in pieces]
            terms = solve(pieces, rest), solve(tops, values[cut:]), solve(tops, rest)
            solved = [
                flat + tf.matmul(right - wrong, top, transpose_b=True)
                for flat, right, wrong in zip(*terms, strict=True)
            ]
        runs = [part.unrotate(bases[i], solved[i]) for i, part in enumerate(self.inputs)]
        return [_concat(runs, 0), *solved[len(runs) :]]

    def _rotate_columns(self, vectors: list[tf.Tensor], matrix: tf.Tensor) -> tf.Tensor:
        if self.output.count == 1:
            return tf.matmul(matrix, vectors[0])
        return tf.transpose(self.output.rotate(vectors, tf.transpose(matrix)))

    def _unrotate_columns(self, vectors: list[tf.Tensor], matrix: tf.Tensor) -> tf.Tensor:
        if self.output.count == 1:
            return tf.matmul(matrix, vectors[0], transpose_b=True)
        return tf.transpose(self.output.unrotate(vectors, tf.transpose(matrix)))

    @property
    def _input_width(self) -> int:
        return self.layer.kernel.shape[:-1].num_elements()

    def input_names(self, part: int) -> list[str]:
        return [f"{self.key}/input{part}_{axis}" for axis in range(len(self.inputs[part].shapes))]

    def _input_moments(self, rows: tf.Tensor) -> dict[str, tf.Tensor]:
        runs = _split(rows, [structure.width for structure in self.inputs], 1)
        moments: dict[str, tf.Tensor] = {}
        for part, structure in enumerate(self.inputs):
            moments.update(zip(self.input_names(part), structure.moments(runs[part]), strict=True))
        return moments

    def _input_rows(self, call: Call, samples: Samples) -> tf.Tensor:
        if self.layer.kernel.shape.rank == 2:
            return samples.select(call.inputs, self._input_width)
        # A sample may hold several images, as under TimeDistributed.
        outer = tf.shape(call.inputs)[: -1 - self.layer.rank]
        images = tf.reduce_prod(outer) // tf.maximum(samples.size, 1)
        kept = tf.range(samples.size) if samples.kept is None else samples.kept
        rows = tf.reshape(kept[:, None] * images + tf.range(images), [-1])
        seeds = tf.reshape(tf.gather(samples.seeds, kept)[:, None] + tf.range(images), [-1])
        return sample_patches(self.layer, *call, rows, seeds)


class EmbeddingBlock(LayerBlock):
    """The inputs are one-hot, so A is exactly the diagonal of each token's frequency."""

    @property
    def variables(self) -> list[tf.Variable]:
        return [self.layer.embeddings]

    @property
    def factor_shapes(self) -> dict[str, Shape]:
        return {**self.matrix_shapes, f"{self.key}/tokens": (self.layer.input_dim,)}

    def __str__(self) -> str:
        return f"input diagonal {self.layer.input_dim}, output {self.output}"

    def sums(
        self, calls: Sequence[Call], derivatives: Sequence[tf.Tensor], samples: Samples
    ) -> dict[str, tf.Tensor]:
        picked = [samples.select(call.inputs, 1, tf.int32) for call in calls]
        tokens = _concat(picked, 0)[:, 0]
        ones = _concat([samples.masked(tf.ones_like(each, tf.float32)) for each in picked], 0)
        shares = ones[:, 0] * samples.share(ones)
        counts = tf.math.unsorted_segment_sum(shares, tokens, self.layer.input_dim)
        return {f"{self.key}/tokens": counts} | self._output_sums(derivatives, samples)

    def precondition(
        self, state: State, gradients: Sequence[tf.Tensor], damping: float
    ) -> list[tf.Tensor]:
        (values,), vectors = _eigen(state, [f"{self.key}/output"])
        spectrum = state[f"{self.key}/tokens"][:, None] * tf.reshape(values, [1, -1])
        rotated = self._rotate_columns(vectors, gradients[0]) / (spectrum + damping)
        return [self._unrotate_columns(vectors, rotated)]


@dataclass(eq=False)
class GruBlock:
    """A `LayerBlock` for each of a GRU's two matrices, with its row of the bias.

    Steps of time count as independent, as a convolution's positions do.
    """

    key: str
    layer: tf_keras.layers.GRUCell
    parts: Sequence[LayerBlock]

    @property
    def name(self) -> str:
        return self.layer.name

    @property
    def variables(self) -> list[tf.Variable]:
        return [self.layer.kernel, self.layer.recurrent_kernel, self.layer.bias]

    @property
    def matrix_shapes(self) -> dict[str, Shape]:
        return {name: s for part in self.parts for name, s in part.matrix_shapes.items()}

    @property
    def factor_shapes(self) -> dict[str, Shape]:
        return {name: s for part in self.parts for name, s in part.factor_shapes.items()}

    def __str__(self) -> str:
        return "; recurrent ".join(map(str, self.parts))

    def precondition(
        self, state: State, gradients: Sequence[tf.Tensor], damping: float
    ) -> list[tf.Tensor]:
        triples = zip(self.parts, gradients[:2], tf.unstack(gradients[2]), strict=True)
        solved = [part.precondition(state, own, damping) for part, *own in triples]
        return [*(kernel for kernel, _ in solved), tf.stack([bias for _, bias in solved])]


@dataclass(eq=False)
class _VariableBlock:
    """A block of one variable."""

    key: str
    variable: tf.Variable

    @property
    def name(self) -> str:
        return self.variable.name.removesuffix(":0")

    @property
    def variables(self) -> list[tf.Variable]:
        return [self.variable]


@dataclass(eq=False)
class DiagonalBlock(_VariableBlock):
    """The diagonal of the Fisher matrix for one variable.

    Without a `fallback_reason`, each sample's gradient is squared. With one, the square of the
    batch's summed gradient stands in: sampled gradients are independent with mean zero, so it has
    the same expectation, costs no extra pass and is noisier.
    """

    fallback_reason: str | None

    @property
    def factor_name(self) -> str:
        return f"{self.key}/diagonal"

    @property
    def matrix_shapes(self) -> dict[str, Shape]:
        return {}

    @property
    def factor_shapes(self) -> dict[str, Shape]:
        return {self.factor_name: tuple(self.variable.shape)}

    def __str__(self) -> str:
        text = f"diagonal {self.variable.shape.num_elements()}"
        return f"{text} (fallback: {self.fallback_reason})" if self.fallback_reason else text

    def precondition(
        self, state: State, gradients: Sequence[tf.Tensor], damping: float
    ) -> list[tf.Tensor]:
        """Returns (diagonal + damping)⁻¹ times the gradient."""
        return [gradients[0] / (state[self.factor_name] + damping)]


@dataclass(eq=False)
class GradientBlock(_VariableBlock):
    """For SOAP-style steps: any other variable. A matrix D has the factors DDᵀ and DᵀD.

    With more than two axes, it counts as the matrix that is nearest to a square.
    """

    sides: Mapping[str, BlockDiagonal]  # of the rows and the columns, by factor; none for a vector

    @property
    def matrix_shapes(self) -> dict[str, Shape]:
        return {name: side.shapes[0] for name, side in self.sides.items()}

    @property
    def factor_shapes(self) -> dict[str, Shape]:
        return {}

    def __str__(self) -> str:
        if not self.sides:
            return f"diagonal {self.variable.shape.num_elements()}"
        return "from its gradient: rows {}, columns {}".format(*self.sides.values())

    def matrix(self, state: State, name: str) -> tf.Tensor:
        return tf.convert_to_tensor(state[name])

    def moments(self, gradient: tf.Tensor) -> dict[str, tf.Tensor]:
        (left, rows), (right, columns) = self.sides.items()
        matrix = tf.reshape(gradient, [rows.width, columns.width])
        return {left: rows.moments(tf.transpose(matrix))[0], right: columns.moments(matrix)[0]}


Block = LayerBlock | GruBlock | DiagonalBlock | GradientBlock


def _eigen(state: State, names: Sequence[str]) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
    values = [tf.convert_to_tensor(state[f"{name}/values"]) for name in names]
    return values, [tf.convert_to_tensor(state[f"{name}/vectors"]) for name in names]


def _concat(tensors: Sequence[tf.Tensor], axis: int) -> tf.Tensor:
    return tensors[0] if len(tensors) == 1 else tf.concat(tensors, axis)


def _split(tensor: tf.Tensor, sizes: Sequence[int], axis: int) -> list[tf.Tensor]:
    return [tensor] if len(sizes) == 1 else tf.split(tensor, sizes, axis)
