"""Winograd convolution on the CPU, for kernels of size 3 along one or two axes, and otherwise 1.

Along one axis, 6 inputs d and a kernel g give 4 outputs Aᵀ[(G g) ⊙ (Bᵀ d)], with half of the
multiplications (Lavin and Gray, arXiv 1509.09308). Two such axes need a quarter. The stride is 1,
and zero padding preserves the size. The functions are fastest for channels-last tensors.
"""

import math
import threading
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

KERNEL_SIZE = 3
OUTPUT_TILE_SIZE = 4
INPUT_TILE_SIZE = OUTPUT_TILE_SIZE + KERNEL_SIZE - 1
# Images are processed in chunks that fit the CPU cache, but amortize reading the kernels.
CHUNK_ELEMENT_COUNT = 2**17  # for each thread
MIN_CHUNK_TILE_COUNT = 192
INPUT_TRANSFORM = (  # Bᵀ
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
KERNEL_TRANSFORM = (  # G
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)
OUTPUT_TRANSFORM = (  # Aᵀ
    (1, 1, 1, 1, 1, 0),
    (0, 1, -1, 2, -2, 0),
    (0, 1, 1, 4, 4, 0),
    (0, 1, -1, 8, -8, 1),
)
_workspace = threading.local()


def compute_convolution(x: Tensor, weight: Tensor) -> Tensor:
    """Convolve (N, C, ...) `x` with an (O, C, ...) `weight`, without autograd or a bias."""
    tiling = _Tiling(x, weight)
    kernels = tiling.read_kernels(tiling.kernel_matrix, weight)
    output = _create_channels_last(x, len(weight))
    for inputs, outputs in tiling.iter_chunks(x, output):
        tiling.write_products(tiling.read_inputs(inputs), kernels.mT, outputs)
    return output


def compute_gradients(x: Tensor, weight: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of `x` and `weight`, from one transform of the output's `gradient`.

    The gradient of `x` is the convolution of `gradient` with the flipped kernel. The gradient of
    `weight` is that of this convolution's kernel, with `x` as the gradient of its output.
    """
    tiling = _Tiling(x, weight)
    flipping_matrix = tiling.kernel_matrix.flip(1)
    kernels = tiling.read_kernels(flipping_matrix, weight)
    input_gradient = _create_channels_last(x, x.shape[1])
    kernel_gradients = _get_buffer("kernel_gradients", kernels.shape, x)
    chunks = tiling.iter_chunks(gradient, x, input_gradient)
    for index, (gradients, inputs, input_gradients) in enumerate(chunks):
        tiles = tiling.read_inputs(gradients)
        tiling.write_products(tiles, kernels, input_gradients)
        kernel_gradients.baddbmm_(tiles.mT, tiling.read_outputs(inputs), beta=min(index, 1))
    weight_gradient = torch.empty_like(weight)
    target = weight_gradient.permute(*range(2, weight.ndim), 0, 1)
    target.copy_(tiling.transform(flipping_matrix.T, kernel_gradients).view(target.shape))
    return input_gradient, weight_gradient


class _Tiling:
    """The division of one convolution's tensors into tiles, and the transforms of those tiles.

    An image spans the axes along which the kernel has size 3. A chunk is (..., *image, channels),
    and its transformed tiles are (6 ** axis_count, tiles, channels).
    """

    def __init__(self, x: Tensor, weight: Tensor) -> None:
        axes = range(2, x.ndim)
        image_axes = [axis for axis in axes if weight.shape[axis] == KERNEL_SIZE]
        self.permutation = [0, *(axis for axis in axes if axis not in image_axes), *image_axes, 1]
        self.image_shape = [x.shape[axis] for axis in image_axes]
        self.axis_count = len(image_axes)
        self.input_matrix = torch.tensor(INPUT_TRANSFORM, dtype=x.dtype)
        self.kernel_matrix = torch.tensor(KERNEL_TRANSFORM, dtype=x.dtype)
        self.output_matrix = torch.tensor(OUTPUT_TRANSFORM, dtype=x.dtype)
        image_tile_count = math.prod(-(-size // OUTPUT_TILE_SIZE) for size in self.image_shape)
        tile_elements = OUTPUT_TILE_SIZE**self.axis_count * max(weight.shape[:2])
        chunk_tile_count = max(CHUNK_ELEMENT_COUNT // tile_elements, MIN_CHUNK_TILE_COUNT)
        self.chunk_image_count = -(-chunk_tile_count * torch.get_num_threads() // image_tile_count)

    def iter_chunks(self, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Yield views of the same images of each (N, C, ...) tensor."""
        chunks = (self._split_images(tensor.permute(self.permutation)) for tensor in tensors)
        return zip(*chunks, strict=True)

    def read_kernels(self, matrix: Tensor, weight: Tensor) -> Tensor:
        """Apply `matrix` to the kernels of `weight`, giving (6 ** axis_count, O, C)."""
        return self.transform(matrix, weight.flatten(2).permute(2, 0, 1), "kernels")

    def read_inputs(self, chunk: Tensor) -> Tensor:
        """Apply Bᵀ to the overlapping input tiles of `chunk`."""
        tiles = self._view_tiles(self._pad_images(chunk, KERNEL_SIZE // 2), INPUT_TILE_SIZE)
        return self.transform(self.input_matrix, tiles, "inputs")

    def read_outputs(self, chunk: Tensor) -> Tensor:
        """Apply A to the output tiles of `chunk`."""
        tiles = self._view_tiles(self._pad_images(chunk, 0), OUTPUT_TILE_SIZE)
        return self.transform(self.output_matrix.T, tiles)

    def write_products(self, inputs: Tensor, kernels: Tensor, chunk: Tensor) -> None:
        """Multiply transformed `inputs` and `kernels`, apply Aᵀ, and store that in `chunk`."""
        name = "scratch" if self.axis_count == 2 else "intermediate"  # see `transform`
        products = _get_buffer(name, (*inputs.shape[:2], kernels.shape[2]), inputs)
        outputs = self.transform(self.output_matrix, torch.bmm(inputs, kernels, out=products))
        padded = self._pad_images(chunk, 0)
        tiles = self._view_tiles(padded, OUTPUT_TILE_SIZE)
        tiles.copy_(outputs.view(tiles.shape))
        if padded is not chunk:
            chunk.copy_(padded[tuple(map(slice, chunk.shape))])

    def transform(self, matrix: Tensor, tiles: Tensor, buffer_name: str = "scratch") -> Tensor:
        """Apply `matrix` along each tile axis. Those axes, or their product, lead in `tiles`."""
        channel_count = tiles.shape[-1]
        # The steps alternate between two buffers, and the last writes to `buffer_name`.
        names = [buffer_name, "intermediate", buffer_name][self.axis_count :: -1]
        if not tiles.is_contiguous():
            tiles = _get_buffer(names[0], tiles.shape, tiles).copy_(tiles)
        batch_size = 1
        for name in names[1:]:
            rows = tiles.view(batch_size, matrix.shape[1], -1)
            tiles = _get_buffer(name, (batch_size, len(matrix), rows.shape[2]), rows)
            torch.bmm(matrix.expand(batch_size, -1, -1), rows, out=tiles)
            batch_size *= len(matrix)
        return tiles.view(batch_size, -1, channel_count)

    def _split_images(self, images: Tensor) -> Iterator[Tensor]:
        """Split the leading axes of `images` into chunks of at most `chunk_image_count` images."""
        slice_image_count = math.prod(images.shape[1 : -self.axis_count - 1])
        if slice_image_count <= self.chunk_image_count:
            yield from images.split(self.chunk_image_count // slice_image_count)
            return
        for inner_images in images.unbind():
            yield from self._split_images(inner_images)

    def _pad_images(self, chunk: Tensor, margin: int) -> Tensor:
        """Pad each image to a multiple of the output tile, and by `margin` on every side."""
        shape = [size + -size % OUTPUT_TILE_SIZE + 2 * margin for size in self.image_shape]
        if shape == self.image_shape:
            return chunk
        leading_shape = chunk.shape[: -self.axis_count - 1]
        padded = _get_buffer("padded", (*leading_shape, *shape, chunk.shape[-1]), chunk)
        interior = padded
        for axis, size in enumerate(self.image_shape, len(leading_shape)):
            before, interior, after = interior.tensor_split([margin, margin + size], axis)
            before.zero_()
            after.zero_()
        interior.copy_(chunk)
        return padded

    def _view_tiles(self, chunk: Tensor, tile_size: int) -> Tensor:
        """Return a (*tile, ..., *tile grid, channels) view of a padded chunk."""
        channel_axis = chunk.ndim - 1
        for axis in range(channel_axis - self.axis_count, channel_axis):
            chunk = chunk.unfold(axis, tile_size, OUTPUT_TILE_SIZE)
        return chunk.permute(*range(channel_axis + 1, chunk.ndim), *range(channel_axis + 1))


def _get_buffer(name: str, shape: Sequence[int], like: Tensor) -> Tensor:
    """Return uninitialized memory of the dtype of `like`, valid until the next call with `name`.

    Reused memory is already in the CPU cache, whereas a new allocation causes page faults.
    """
    buffers = vars(_workspace)
    element_count = math.prod(shape)
    buffer = buffers.get(name)
    if buffer is None or len(buffer) < element_count or buffer.dtype != like.dtype:
        with torch.inference_mode(False):
            buffer = buffers[name] = like.new_empty(element_count)
    return buffer[:element_count].view(*shape)


def _create_channels_last(x: Tensor, channel_count: int) -> Tensor:
    """Allocate a channels-last tensor like (N, C, ...) `x`, with `channel_count` channels."""
    shape = (len(x), channel_count, *x.shape[2:])
    return torch.empty_permuted(shape, (0, *range(2, x.ndim), 1), dtype=x.dtype, device=x.device)
