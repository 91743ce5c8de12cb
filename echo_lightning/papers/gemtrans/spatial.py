"""The spatial transformer: a timm ViT that encodes grayscale frames of G × G patches.

With two scales, C × C coarse patches follow the fine ones, so a frame has P = G × G + C × C tokens.
"""

from functools import partial
from typing import Any

import timm
import torch
from timm.layers import build_sincos2d_pos_embed
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

from echo_lightning.errors import UserError, require
from echo_lightning.nn.cpu_layers import CpuOptimizedLinear
from echo_lightning.papers.gemtrans.transformer import Encoding, encode_sequence, set_dropout

MAX_CPU_CHUNK_ELEMENTS = 1_250_000  # frames × patches × width: eight frames of ViT-B
SINCOS_TEMPERATURE = 20.0  # sets the longest wavelength, which suits grids of 6 to 14 patches


def build_vit(name: str, size: int, **overrides: int | None) -> VisionTransformer:
    """Build a randomly initialized ViT without a classification head.

    Args:
        name: The timm model name.
        size: Image height and width in pixels.
        **overrides: Arguments of `timm.create_model`. None keeps the architecture's default.

    Raises:
        UserError: If `name` is not a plain ViT, or its patch size does not divide `size`.
    """
    example = "such as vit_base_patch16_224.augreg_in21k"
    require(timm.is_model(name), f"--model.backbone {name} is not a timm model, {example}")
    arguments: dict[str, Any] = {
        key: value for key, value in overrides.items() if value is not None
    }
    try:
        vit = timm.create_model(name, img_size=size, num_classes=0, **arguments)
    except (TypeError, RuntimeError, AssertionError) as error:
        raise UserError(f"--model.backbone {name} cannot be built as a ViT: {error}") from error
    require(
        _is_plain_vit(vit),
        f"--model.backbone {name} is not a plain ViT with a class token, {example}",
    )
    assert isinstance(vit, VisionTransformer)
    patch_size = vit.patch_embed.patch_size[0]
    require(
        size % patch_size == 0,
        f"--model.size {size} must be a multiple of the patch size, {patch_size}",
    )
    return vit


def initialize_sincos_positions(vit: Any) -> None:
    """Replace the patches' random position embeddings, which their content would dominate."""
    positions = build_sincos2d_pos_embed(
        vit.patch_embed.grid_size, vit.embed_dim, SINCOS_TEMPERATURE
    )
    vit.pos_embed.data[0, -len(positions) :, : positions.shape[1]] = positions


def _is_plain_vit(vit: Any) -> bool:
    """Return whether `SpatialEncoder`, which calls the layers directly, matches timm's forward."""
    if type(vit) is not VisionTransformer or type(vit.blocks[-1]) is not Block:
        return False
    attention: Any = vit.blocks[-1].attn
    patch_norm = getattr(vit.patch_embed, "norm", None)
    skipped_layers = (vit.fc_norm, patch_norm, attention.q_norm, attention.norm)
    return (
        vit.cls_token is not None
        and vit.num_prefix_tokens == 1
        and all(isinstance(layer, nn.Identity) for layer in skipped_layers)
    )


def _prepend_class_token(patch_mask: Tensor) -> Tensor:
    """Convert an (N, P) mask to (N, 1 + P), with True for the class token."""
    return functional.pad(patch_mask, (1, 0), value=True)


class SpatialEncoder(nn.Module):
    """The transformer over the patches of a frame.

    Args:
        vit: A result of `build_vit`. Its dropout and linear layers are replaced in place.
        dropout: Dropout rate of the blocks.
        recompute: Use gradient checkpointing.
        coarse_patch_size: In pixels; None for one scale. A coarse patch is downsampled to the size
            of a fine one, so both scales share the ViT's patch embedding.
    """

    def __init__(
        self,
        vit: VisionTransformer,
        dropout: float,
        recompute: bool = False,
        coarse_patch_size: int | None = None,
    ) -> None:
        super().__init__()
        self.vit = vit
        self.recompute = recompute
        self.width: int = vit.embed_dim
        self.grid_size: int = vit.patch_embed.grid_size[0]  # G
        self.patch_size: int = vit.patch_embed.patch_size[0]
        self.coarse_grid_size = 0  # C
        if coarse_patch_size:
            image_size = self.grid_size * self.patch_size
            require(
                coarse_patch_size > self.patch_size
                and coarse_patch_size % self.patch_size == 0
                and image_size % coarse_patch_size == 0,
                f"--model.coarse_patch_size must be a larger multiple of the patch size, "
                f"{self.patch_size}, and divide --model.size {image_size}; got {coarse_patch_size}",
            )
            self.coarse_grid_size = image_size // coarse_patch_size
            self.coarse_embedding = nn.Parameter(0.02 * torch.randn(self.width))
        self.blocks: list[Any] = list(vit.blocks)  # not a ModuleList: `vit` registers them
        for block in self.blocks:
            set_dropout(block, dropout)
            for name, layer in list(block.named_modules()):
                if isinstance(layer, nn.Linear):
                    block.set_submodule(name, CpuOptimizedLinear.from_linear(layer))

    def forward(
        self,
        frames: Tensor,
        rollout: bool = False,
        patch_mask: Tensor | None = None,
        token_indices: Tensor | None = None,
    ) -> Encoding:
        """Encode each frame independently.

        Args:
            frames: (N, S, S) standardized frames.
            rollout: Return attention rollout instead of the last block's attention.
            patch_mask: (N, P), False for patches to skip. Their outputs are zero.
            token_indices: (N, M) indices along P, instead of `patch_mask`. Only these patches are
                encoded, and the outputs have M tokens.

        Returns:
            The encoding, with the ViT's final norm applied to `summary`.
        """
        if torch.onnx.is_in_onnx_export():  # one chunk, in which patches are masked, not skipped
            key_mask = None if patch_mask is None else _prepend_class_token(patch_mask)
            encoding = encode_sequence(self.blocks, self.embed_patches(frames), key_mask)
            return encoding._replace(summary=self.vit.norm(encoding.summary))
        if not frames.is_cpu or torch.compiler.is_compiling():
            encoding = self._encode_chunk(frames, rollout, patch_mask, token_indices)
            return encoding._replace(summary=self.vit.norm(encoding.summary))
        # On a CPU, small chunks are faster: each large allocation causes page faults.
        token_count = self.grid_size**2 if token_indices is None else token_indices.shape[1]
        chunk_size = max(MAX_CPU_CHUNK_ELEMENTS // (token_count * self.width), 1)
        encodings = []
        for start in range(0, len(frames), chunk_size):
            chunk = slice(start, start + chunk_size)
            selection = (None if x is None else x[chunk] for x in (patch_mask, token_indices))
            encodings.append(self._encode_chunk(frames[chunk], rollout, *selection))
        summary, attention, tokens = (torch.cat(field) for field in zip(*encodings, strict=True))
        return Encoding(self.vit.norm(summary), attention, tokens)

    def _encode_chunk(
        self, frames: Tensor, rollout: bool, patch_mask: Tensor | None, token_indices: Tensor | None
    ) -> Encoding:
        """Compute `forward` for a subset of the frames, without the final norm."""
        x = self.embed_patches(frames, token_indices)
        run_blocks = partial(
            encode_sequence, self.blocks, rollout=rollout, recompute=self.recompute
        )
        if patch_mask is None:
            return run_blocks(x)
        # Sort the selected tokens first. Frames with fewer of them are padded with masked keys.
        token_mask = _prepend_class_token(patch_mask)
        max_length = int(token_mask.sum(1).max())
        order = (~token_mask).argsort(dim=1, stable=True)[:, :max_length]
        valid = token_mask.gather(1, order)
        summary, attention, tokens = run_blocks(
            x.take_along_dim(order[..., None], 1), None if valid.all() else valid
        )
        patch_indices = order[:, 1:] - 1
        tokens = tokens * valid[:, 1:, None]
        return Encoding(
            summary,
            attention.new_zeros(patch_mask.shape).scatter(1, patch_indices, attention),
            tokens.new_zeros(x[:, 1:].shape).scatter(
                1, patch_indices[..., None].expand_as(tokens), tokens
            ),
        )

    @property
    def grid_sizes(self) -> tuple[int, ...]:
        """The number of patches along an axis at each scale, from fine to coarse."""
        return tuple(filter(None, (self.grid_size, self.coarse_grid_size)))

    def embed_patches(self, frames: Tensor, token_indices: Tensor | None = None) -> Tensor:
        """Convert `frames` (N, S, S) to the first block's input (N, 1 + P, width).

        With `token_indices` (N, M), only those patches follow the class token.
        """
        projection: Any = self.vit.patch_embed.proj
        patches = self._split_patches(frames)
        # timm's embedding of zeros is the class token, and the position of each fine patch.
        # With a batch of one, the class token's gradient would be a view, which DDP warns about.
        zeros = projection.weight.new_zeros(2, self.grid_size, self.grid_size, self.width)
        positions = self.vit._pos_embed(zeros if self.vit.dynamic_img_size else zeros.flatten(1, 2))
        class_token = positions[:1, :1]
        positions = positions[0, 1:]
        if self.coarse_grid_size:
            factor = self.grid_size // self.coarse_grid_size
            coarse_frames = functional.avg_pool2d(frames, factor)
            patches = torch.cat([patches, self._split_patches(coarse_frames)], 1)
            blocks = positions.view(self.coarse_grid_size, factor, -1, factor, self.width)
            coarse_positions = blocks.mean((1, 3)).flatten(0, 1) + self.coarse_embedding
            positions = torch.cat([positions, coarse_positions])
        if token_indices is not None:
            patches = patches.gather(1, token_indices[..., None].expand(-1, -1, patches.shape[2]))
            positions = functional.embedding(token_indices, positions)
        # Summing the RGB kernels equals repeating the frame in three channels, gradients included.
        x = functional.linear(patches, projection.weight.sum(1).flatten(1), projection.bias)
        class_tokens = class_token.expand(x.shape[0], -1, -1)
        return self.vit.norm_pre(torch.cat([class_tokens, x + positions], 1))

    def _split_patches(self, frames: Tensor) -> Tensor:
        """Convert (N, H, W) `frames` to (N, patches, pixels), both in row-major order."""
        patches = frames.unflatten(2, (-1, self.patch_size)).unflatten(1, (-1, self.patch_size))
        return patches.transpose(2, 3).flatten(3).flatten(1, 2)
