"""Chooses a block for every trainable variable, and sizes it, before anything is allocated."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
import tf_keras

from tfa_ext.console import format_bytes
from tfa_ext.errors import ConfigError, refuse
from tfa_ext.kfac import inverses, patches
from tfa_ext.kfac.blocks import (
    Block,
    DiagonalBlock,
    EmbeddingBlock,
    GradientBlock,
    GruBlock,
    LayerBlock,
)
from tfa_ext.kfac.capture import Layer, kernel_of, sites_of
from tfa_ext.kfac.frames import frames_of
from tfa_ext.kfac.probe import Findings, probe
from tfa_ext.kfac.structures import BlockDiagonal, Kronecker, Shape, Structure
from tfa_ext.networks.convolution import Conv2D
from tfa_ext.networks.gru import Gru

_MAX_BLOCK_SIZE = 256  # of a block-diagonal factor
_MAX_EXACT_DIAGONAL = 64  # each element costs a pass from the variable to the likelihood
_FLOAT_BYTES = 4
_WIDE_OUTPUT_RANK = 64  # eigenvalues of its output factor that a layer with a wide input keeps
_FACTORED = (
    tf_keras.layers.Dense,
    Conv2D,
    tf_keras.layers.Conv2D,
    tf_keras.layers.Conv1D,
    tf_keras.layers.Embedding,
    Gru,
)


@dataclass(frozen=True, eq=False)
class Plan:
    """The blocks of a model, in the order of its trainable variables."""

    blocks: Sequence[Block]
    notes: Sequence[str]
    max_width: int  # of a full factor
    input_spec: Any
    is_natural: bool = True

    def for_adam(self) -> "Plan":
        """The plan for SOAP-style steps, which gives every matrix Kronecker factors."""
        blocks = [_for_adam(block, self.max_width) for block in self.blocks]
        return dataclasses.replace(self, blocks=blocks, is_natural=False)

    @property
    def variables(self) -> list[tf.Variable]:
        return [variable for block in self.blocks for variable in block.variables]

    @property
    def layer_blocks(self) -> list[LayerBlock]:
        parts = [block.parts if isinstance(block, GruBlock) else [block] for block in self.blocks]
        return [block for own in parts for block in own if isinstance(block, LayerBlock)]

    @property
    def diagonal_blocks(self) -> list[DiagonalBlock]:
        return [block for block in self.blocks if isinstance(block, DiagonalBlock)]

    @property
    def jobs(self) -> list[inverses.Job]:
        others = [block for block in self.blocks if isinstance(block, GradientBlock)]
        return inverses.list_jobs([*self.layer_blocks, *others])

    @property
    def factor_shapes(self) -> dict[str, Shape]:
        """Of the factors that are summed over samples."""
        return {name: s for block in self.blocks for name, s in block.factor_shapes.items()}

    def by_block(self, gradients: Sequence[tf.Tensor]) -> list[list[tf.Tensor]]:
        """Groups one tensor for each of `variables`."""
        remaining = iter(gradients)
        return [[next(remaining) for _ in block.variables] for block in self.blocks]

    @property
    def state_bytes(self) -> int:
        return sum(map(self._bytes_of, self.blocks))

    def workspace_bytes(self, chunk_size: int) -> int:
        """Adds up the temporaries of all the pieces, as if they were alive together."""
        floats = 4 * sum(map(math.prod, self.factor_shapes.values()))  # chunk, total, mean, blend
        floats += 8 * sum(variable.shape.num_elements() for variable in self.variables)
        matrices = [shape for block in self.blocks for shape in block.matrix_shapes.values()]
        floats += (5 if self.is_natural else 8) * sum(map(math.prod, matrices))  # decomposition
        for block in self.layer_blocks:
            per_sample = 4 * block.floats_per_sample  # values, derivatives and copies of both
            if kernel_of(block.layer).shape.rank > 2:
                patch = block.layer.kernel.shape[:-1].num_elements()
                per_sample += 6 * patches.PER_IMAGE * patch
            floats += chunk_size * per_sample
        for diagonal in self.diagonal_blocks:
            if diagonal.fallback_reason is None:
                floats += chunk_size * 4 * diagonal.variable.shape.num_elements() ** 2
        return _FLOAT_BYTES * floats

    def describe(self) -> str:
        width = max(len(block.name) for block in self.blocks)
        lines = [f"K-FAC keeps {format_bytes(self.state_bytes)} of factors, bases and momentum:"]
        for block in self.blocks:
            size = format_bytes(self._bytes_of(block))
            lines.append(f"  {block.name:<{width}}  {size:>10}  {block}")
        return "\n".join([*lines, *(f"  {note}" for note in self.notes)])

    def state_shapes(self, block: Block) -> dict[str, Shape]:
        """Returns the name and shape of each float32 variable that `block` needs."""
        shapes = block.factor_shapes | block.matrix_shapes
        for name, shape in block.matrix_shapes.items():
            shapes[f"{name}/vectors"] = shape
            shapes[f"{name}/values"] = shape[:-1]
        if not self.is_natural:
            moments = ("first", "second")
            return shapes | {
                f"{x.key}/{name}": x.shape for x in frames_of(block) for name in moments
            }
        for index, variable in enumerate(block.variables):
            shapes[f"{block.key}/momentum{index}"] = tuple(variable.shape)
        return shapes

    def _bytes_of(self, block: Block) -> int:
        return _FLOAT_BYTES * sum(map(math.prod, self.state_shapes(block).values()))


def make_plan(
    model: Any, input_spec: Any, max_width: int, only: Sequence[tf.Variable] | None = None
) -> Plan:
    """Returns the plan for `model`, or for a list of models and variables, or for `only` a part."""
    members = list(model) if isinstance(model, list | tuple) else [model]
    variables = {id(v): v for member in members for v in _trainable_variables(member)}
    if only is not None:
        if strays := [each.name for each in only if id(each) not in variables]:
            raise refuse("Kfac.variables", strays[0], "trainable variables of the model")
        chosen = set(map(id, only))
        variables = {key: each for key, each in variables.items() if key in chosen}
    if not variables:
        raise ConfigError("Kfac was given a model with no trainable variables.")
    models = [member for member in members if isinstance(member, tf_keras.layers.Layer)]
    layers = {id(layer): layer for model in models for layer in model._flatten_layers()}
    owners = collections.defaultdict(list)
    for layer in layers.values():
        for key in {id(variable) for variable in layer._trainable_weights}:
            owners[key].append(layer)
    obstacles = {key: _obstacle(layer, variables, owners) for key, layer in layers.items()}

    findings = Findings()
    for model in models:
        candidates = [layer for layer in model._flatten_layers() if not obstacles[id(layer)]]
        if candidates:
            probe(model, [s for layer in candidates for s in sites_of(layer)], input_spec, findings)
        for layer in candidates:
            obstacles[id(layer)] = findings.obstacles.get(id(sites_of(layer)[0]))

    blocks: list[Block] = []
    planned: set[int] = set()
    for variable in variables.values():
        if id(variable) in planned:
            continue
        name = f"block{len(blocks)}"
        owner = owners[id(variable)][-1] if owners[id(variable)] else None
        if owner is not None and not obstacles[id(owner)]:
            blocks.append(_factored_block(name, owner, findings, max_width))
        else:
            obstacle = obstacles[id(owner)] if _is_keras_layer(owner) else None
            if obstacle is None and variable.shape.num_elements() > _MAX_EXACT_DIAGONAL:
                obstacle = f"a free variable of more than {_MAX_EXACT_DIAGONAL} elements"
            blocks.append(DiagonalBlock(name, variable, obstacle))
        planned.update(map(id, blocks[-1].variables))
    return Plan(blocks, findings.notes, max_width, input_spec)


def _for_adam(block: Block, max_width: int) -> Block:
    if isinstance(block, GruBlock):
        return dataclasses.replace(block, parts=list(map(_uncentred, block.parts)))
    if isinstance(block, LayerBlock):
        return _uncentred(block)
    shape, size = block.variable.shape, block.variable.shape.num_elements()
    heights = [shape[:axis].num_elements() for axis in range(1, shape.rank)]
    height = max(heights, key=lambda rows: min(rows, size // rows), default=1)
    widths = {"rows": height, "columns": size // height} if 1 < height < size else {}
    sides = {f"{block.key}/{name}": _block_diagonal(x, max_width) for name, x in widths.items()}
    return GradientBlock(block.key, block.variable, sides)


def _uncentred(block: LayerBlock) -> LayerBlock:
    return dataclasses.replace(block, is_centred=False, output_rank=None)


def _trainable_variables(member: Any) -> list[tf.Variable]:
    if isinstance(member, tf.Variable):
        variables = [member] if member.trainable else []
    elif isinstance(member, tf_keras.layers.Layer):
        if not member.built:
            raise ConfigError(
                f"Kfac needs a built model, and {member.name} is not built. Call it once on a "
                "batch, or call create_variables() if it is a TF-Agents network."
            )
        variables = member.trainable_variables
    elif any(cls.__module__.startswith("keras.") for cls in type(member).__mro__):
        raise ConfigError(
            f"Kfac needs a Keras 2 model, and this {type(member).__name__} comes from the keras "
            "package (Keras 3). Build it with `import tf_keras`."
        )
    else:
        wanted = "a built tf_keras model or layer, a TF-Agents network, or a list of them"
        raise refuse("Kfac.model", member, wanted)
    for variable in variables:
        if not variable.dtype.is_floating:
            raise ConfigError(
                f"Kfac cannot train {variable.name}, whose type is {variable.dtype.name}. "
                "Make it a float or set trainable=False."
            )
    return variables


def _is_keras_layer(layer: Layer | None) -> bool:
    """Whether `layer` derives from one of Keras' own layers that has weights."""
    modules = [cls.__module__ for cls in type(layer).__mro__]
    return any(module.startswith("tf_keras.") and ".layers." in module for module in modules)


def _obstacle(
    layer: Layer, trainable: dict[int, tf.Variable], owners: dict[int, list[Layer]]
) -> str | None:
    """Returns why `layer` cannot have Kronecker factors, or None if it can."""
    cls = type(layer)
    base = next((each for each in _FACTORED if isinstance(layer, each)), None)
    if base is None:
        return f"{cls.__name__} has no Kronecker factors"
    methods = [name for name in ("call", "convolution_op") if hasattr(base, name)]
    if "call" in vars(layer) or any(getattr(cls, m) is not getattr(base, m) for m in methods):
        return f"{cls.__name__} overrides the computation of {base.__name__}"
    if not layer.built:
        return "not built"
    if getattr(layer, "groups", 1) != 1:
        return "grouped convolution"
    if getattr(layer, "data_format", None) == "channels_first":
        return "channels_first convolution"
    weights = {id(kernel_of(site)) for site in sites_of(layer)}
    weights |= {id(layer.bias)} if getattr(layer, "use_bias", False) else set()
    if weights != set(map(id, layer._trainable_weights)) or not weights <= set(trainable):
        return "its trainable weights are not just its kernel and bias"
    if any(len(owners[weight]) > 1 for weight in weights):
        return "weights shared between layers"
    return None


def _factored_block(key: str, layer: Layer, findings: Findings, max_width: int) -> Block:
    if isinstance(layer, Gru):
        sites = enumerate(sites_of(layer))
        return GruBlock(
            key, layer, [_layer_block(f"{key}_{i}", site, findings, max_width) for i, site in sites]
        )
    if isinstance(layer, tf_keras.layers.Embedding):
        output = _block_diagonal(layer.output_dim, max_width)
        floats = findings.floats_per_sample.get(id(layer), layer.output_dim)
        return EmbeddingBlock(key, layer, [], output, False, None, floats)
    return _layer_block(key, layer, findings, max_width)


def _layer_block(key: str, layer: Layer, findings: Findings, max_width: int) -> LayerBlock:
    *input_shape, outputs = layer.kernel.shape
    width = math.prod(input_shape)
    is_wide = width > max_width
    inputs: list[Structure] = [BlockDiagonal(width + layer.use_bias)]
    if is_wide:
        layout = [tuple(input_shape)]
        if len(input_shape) == 1:
            layout = findings.layouts.get(id(layer), layout)
        inputs = [_wide_structure(shape, max_width) for shape in layout]
    output = _block_diagonal(outputs, max_width)
    saves_work = is_wide and output.count == 1 and outputs > 2 * _WIDE_OUTPUT_RANK
    rank = _WIDE_OUTPUT_RANK if saves_work else None
    floats = findings.floats_per_sample.get(id(layer))
    if floats is None:
        built_for = getattr(layer, "_build_input_shape", None) or [None, input_shape[-1]]
        positions = math.prod(dim or 1 for dim in list(built_for)[1:-1])
        floats = positions * (input_shape[-1] + outputs)
    return LayerBlock(key, layer, inputs, output, is_wide, rank, floats)


def _wide_structure(shape: Shape, max_width: int) -> Structure:
    space_and_channels = (math.prod(shape[:-1]), shape[-1])
    for candidate in (space_and_channels, shape):
        dims = tuple(dim for dim in candidate if dim > 1)
        if len(dims) > 1 and max(dims) <= max_width:
            return Kronecker(dims)
    return _block_diagonal(math.prod(shape), max_width)


def _block_diagonal(width: int, max_width: int) -> BlockDiagonal:
    if width <= max_width:
        return BlockDiagonal(width)
    return BlockDiagonal(width, -(-width // min(max_width, _MAX_BLOCK_SIZE)))
