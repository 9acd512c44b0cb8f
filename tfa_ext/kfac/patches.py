"""Samples the input patches of a convolution without extracting them all."""

import tensorflow as tf
import tf_keras

PER_IMAGE = 4  # patches that enter a convolution's input factor
_PRIME = 2**31 - 1


def sample_positions(seeds: tf.Tensor, total: tf.Tensor | int, count: int) -> tf.Tensor:
    """Returns `count` of `total` positions for each seed, [M] -> [M, count].

    One position comes from each of `count` equal runs, so all are equally likely, and all are
    taken when `count` equals `total`. A row depends on its own seed alone.
    """
    run = tf.range(count, dtype=tf.int64)
    total = tf.cast(total, tf.int64)
    mixed = (tf.cast(seeds, tf.int64)[:, None] * 48271 + (run + 1) * 1103515245) % _PRIME
    for _ in range(2):
        mixed = (mixed * mixed + 12345) % _PRIME
    return tf.cast((run * total + mixed % total) // count, tf.int32)


def sample_patches(
    layer: tf_keras.layers.Conv1D | tf_keras.layers.Conv2D,
    images: tf.Tensor,
    outputs: tf.Tensor,
    rows: tf.Tensor,
    seeds: tf.Tensor,
) -> tf.Tensor:
    """Returns up to `PER_IMAGE` patches from each of `rows`, flattened in the kernel's order.

    Args:
      layer: A channels-last convolution.
      images: Its input [..., H, W, C], or [..., W, C] for a Conv1D.
      outputs: Its output, of which only the shape is read.
      rows: The images to take patches from [M], counting through all leading axes.
      seeds: One for each of `rows` [M].
    """
    if layer.rank == 1:
        images, outputs = images[..., None, :, :], outputs[..., None, :, :]
    strides, dilations, kernel = (
        (1, *each)[-2:] for each in (layer.strides, layer.dilation_rate, layer.kernel_size)
    )
    is_padded = layer.padding != "valid"
    sizes, output_sizes = _map_size(images), _map_size(outputs)
    total = output_sizes[0] * output_sizes[1]
    count = min(PER_IMAGE, total) if isinstance(total, int) else PER_IMAGE
    positions = sample_positions(seeds, total, count)
    pixels = []  # per axis, [M, count, kernel size]
    for axis, position in enumerate([positions // output_sizes[1], positions % output_sizes[1]]):
        stride, reach = strides[axis], (kernel[axis] - 1) * dilations[axis]
        offsets = tf.range(kernel[axis]) * dilations[axis]
        if layer.padding == "same":
            span = (output_sizes[axis] - 1) * stride + reach + 1
            offsets -= tf.maximum(span - sizes[axis], 0) // 2
        elif layer.padding == "causal":
            offsets -= reach
        pixels.append(position[..., None] * stride + offsets)
    y, x = pixels[0][..., :, None], pixels[1][..., None, :]
    inside = (y >= 0) & (y < sizes[0]) & (x >= 0) & (x < sizes[1])
    within_image = y * sizes[1] + x
    if is_padded:
        within_image = tf.where(inside, within_image, 0)
    first = tf.cast(rows, tf.int64) * tf.cast(sizes[0] * sizes[1], tf.int64)
    index = first[:, None, None, None] + tf.cast(within_image, tf.int64)
    (height, width), channels = kernel, layer.kernel.shape[-2]
    patches = tf.cast(tf.gather(tf.reshape(images, [-1, channels]), index), tf.float32)
    if is_padded:
        patches *= tf.cast(inside, tf.float32)[..., None]
    return tf.reshape(patches, [-1, height * width * channels])


def _map_size(maps: tf.Tensor) -> list[tf.Tensor | int]:
    return [maps.shape[axis] or tf.shape(maps)[axis] for axis in (-3, -2)]
