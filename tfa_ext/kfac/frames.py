"""Weights as matrices, and the eigenbases of their rows and columns, for SOAP-style steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from tfa_ext.kfac.blocks import Block, EmbeddingBlock, GradientBlock, GruBlock, LayerBlock
from tfa_ext.kfac.structures import BlockDiagonal, Shape, Structure

Bases = Mapping[str, tf.Tensor]  # eigenvectors, by the name of their factor


class Run(NamedTuple):
    """Neighbouring rows, or all the columns. Without a structure, they keep their own axes."""

    width: int
    structure: Structure | None = None
    factors: Sequence[str] = ()

    @property
    def rotated_width(self) -> int:
        own = self.structure
        return own.count * own.size if isinstance(own, BlockDiagonal) else self.width

    def turn(self, bases: Bases, matrix: tf.Tensor, is_back: bool) -> tf.Tensor:
        if self.structure is None:
            return matrix
        turn = self.structure.unrotate if is_back else self.structure.rotate
        return turn([bases[name] for name in self.factors], matrix)


class Piece(NamedTuple):
    """A variable, or one row of it."""

    variable: tf.Variable
    row: int | None = None

    @property
    def shape(self) -> tf.TensorShape:
        return self.variable.shape[self.row is not None :]


@dataclass(frozen=True, eq=False)
class Frame:
    """One matrix, made of `pieces` that lie one under the other."""

    key: str
    pieces: Sequence[Piece]
    rows: Sequence[Run]
    columns: Run

    @property
    def shape(self) -> Shape:
        """In the eigenbases."""
        return sum(run.rotated_width for run in self.rows), self.columns.rotated_width

    def gather(self, values: Mapping[int, tf.Tensor]) -> tf.Tensor:
        """The matrix, from a value for each variable's `id`."""
        parts = [(values[id(piece.variable)], piece.row) for piece in self.pieces]
        chosen = [whole if row is None else whole[row] for whole, row in parts]
        return tf.concat([tf.reshape(x, [-1, self.columns.width]) for x in chosen], 0)

    def scatter(self, matrix: tf.Tensor) -> list[tf.Tensor]:
        """Undoes `gather`, for each piece."""
        sizes = [piece.shape.num_elements() // self.columns.width for piece in self.pieces]
        parts = zip(tf.split(matrix, sizes), self.pieces, strict=True)
        return [tf.reshape(part, piece.shape) for part, piece in parts]

    def rotate(self, bases: Bases, matrix: tf.Tensor) -> tf.Tensor:
        """Into `bases`. The matrix may be in other bases already."""
        return self._turn(bases, matrix, is_back=False)

    def unrotate(self, bases: Bases, matrix: tf.Tensor) -> tf.Tensor:
        return self._turn(bases, matrix, is_back=True)

    def _turn(self, bases: Bases, matrix: tf.Tensor, is_back: bool) -> tf.Tensor:
        is_padded = matrix.shape[0] == self.shape[0]
        sizes = [run.rotated_width if is_padded else run.width for run in self.rows]
        runs = zip(self.rows, tf.split(matrix, sizes), strict=True)
        matrix = tf.concat([run.turn(bases, part, is_back) for run, part in runs], 0)
        if self.columns.structure == BlockDiagonal(self.columns.width):
            return tf.matmul(matrix, bases[self.columns.factors[0]], transpose_b=is_back)
        return tf.transpose(self.columns.turn(bases, tf.transpose(matrix), is_back))


def frames_of(block: Block) -> list[Frame]:
    if isinstance(block, GruBlock):
        kernels, bias = block.variables[:2], block.variables[2]
        return [
            _of_layer(part, [Piece(kernels[i]), Piece(bias, i)])
            for i, part in enumerate(block.parts)
        ]
    pieces = list(map(Piece, block.variables))
    if isinstance(block, LayerBlock):
        return [_of_layer(block, pieces)]
    assert isinstance(block, GradientBlock)
    if not block.sides:
        return [Frame(block.key, pieces, [Run(1)], Run(block.variable.shape.num_elements()))]
    rows, columns = (Run(side.width, side, [name]) for name, side in block.sides.items())
    return [Frame(block.key, pieces, [rows], columns)]


def _of_layer(block: LayerBlock, pieces: list[Piece]) -> Frame:
    rows = [Run(x.width, x, block.input_names(i)) for i, x in enumerate(block.inputs)]
    if isinstance(block, EmbeddingBlock):
        rows = [Run(block.layer.input_dim)]
    elif block.is_wide and block.layer.use_bias:
        rows.append(Run(1))
    columns = Run(block.output.width, block.output, [f"{block.key}/output"])
    return Frame(block.key, pieces, rows, columns)
