"""One level of GEMTrans: timm blocks that summarize a sequence in its class token.

Shapes are for N sequences of L tokens of width D. The class token, where present, is first.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from echo_lightning.nn.cpu_layers import CpuOptimizedDropout

# The rollout that selects tokens for the prototypes.
ROLLOUT_DISCARD_FRACTION = 0.9  # of each block's attention weights; the smallest are set to zero
ROLLOUT_IDENTITY_WEIGHT = 0.2
TIE_BREAK_WEIGHT = 1e-6  # of the last block's attention


@dataclass(frozen=True)
class TransformerConfig:
    """The dimensions of the temporal or the video transformer."""

    width: int
    depth: int = 2  # number of blocks
    head_count: int = 4
    mlp_width: int = 128


class Encoding(NamedTuple):
    """The output of a stack of blocks."""

    summary: Tensor  # (N, D) the class token after the last block, before the final norm
    attention: Tensor  # (N, L) the class token's attention to the other tokens
    tokens: Tensor  # (N, L, D) the input of the last block, without the class token


def encode_sequence(
    blocks: Sequence[Block],
    x: Tensor,
    valid: Tensor | None = None,
    *,
    rollout: bool = False,
    recompute: bool = False,
) -> Encoding:
    """Run `blocks`, computing only the class token's output in the last one.

    Args:
        blocks: The transformer blocks.
        x: (N, 1 + L, D) input tokens.
        valid: (N, 1 + L), False for tokens that are masked as keys.
        rollout: Return the attention rollout through all blocks, not the last block's attention.
        recompute: Use gradient checkpointing, which saves memory but repeats the forward pass.

    Returns:
        The encoding. Its attention is averaged over heads, and taken before dropout.
    """
    mask = None if valid is None else valid[:, None, None, :]
    earlier_attention = []
    for block in blocks[:-1]:
        layer: Any = block.attn
        # A CPU has no fused kernel with dropout, and the unfused path uses `CpuOptimizedDropout`.
        layer.fused_attn = not (x.is_cpu and block.training and layer.attn_drop.p)
        if rollout:
            weights, _ = _compute_attention(block, x, mask, query_count=x.shape[1])
            earlier_attention.append(weights.mean(1))
        if recompute and torch.is_grad_enabled():
            x = checkpoint(block, x, mask, use_reentrant=False)
        else:
            x = block(x, mask)

    # Only the class token is passed to the next level, so the last block needs no other query.
    last: Any = blocks[-1]
    weights, values = _compute_attention(last, x, mask, query_count=1)
    context = (last.attn.attn_drop(weights).to(values.dtype) @ values).flatten(1)
    summary = x[:, 0] + last.drop_path1(last.ls1(last.attn.proj_drop(last.attn.proj(context))))
    summary = summary + last.drop_path2(last.ls2(last.mlp(last.norm2(summary))))

    attention = weights.mean(1)  # (N, 1, 1 + L)
    if rollout:
        attention = _add_residual(attention)
        for matrix in reversed(earlier_attention):
            attention = attention @ _add_residual(matrix)
    return Encoding(summary, attention[:, 0, 1:], x[:, 1:])


def encode_top_tokens(
    blocks: Sequence[Any], x: Tensor, valid: Tensor | None, keep_count: int, candidate_count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Run `blocks`, restricting the last to the class token and the most attended tokens.

    Args:
        blocks: The transformer blocks.
        x: (N, 1 + L, D) input tokens.
        valid: (N, 1 + L), False for tokens that are masked as keys.
        keep_count: Number of tokens to select, in addition to the class token.
        candidate_count: They are selected from this many tokens at the start of the L.

    Returns:
        The outputs (N, 1 + keep_count, D), the selected indices along L (N, keep_count), and the
        last block's unrestricted input (N, 1 + L, D).
    """
    mask = None if valid is None else valid[:, None, None, :]
    token_count = x.shape[1]
    discard_count = int(ROLLOUT_DISCARD_FRACTION * token_count**2)
    identity = torch.eye(token_count, device=x.device).expand(len(x), -1, -1)
    rollout_matrix = identity
    for block in blocks[:-1]:
        weights = _compute_attention(block, x, mask, query_count=token_count)[0].mean(1)
        threshold = weights.flatten(1).kthvalue(discard_count).values[:, None, None]
        weights = weights * (weights > threshold) + ROLLOUT_IDENTITY_WEIGHT * identity
        rollout_matrix = weights / weights.sum(2, keepdim=True) @ rollout_matrix
        x = block(x, mask)
    scores = _compute_attention(blocks[-1], x, mask, query_count=1)[0].mean(1)[:, 0]
    # The first block's class token is independent of the image, so rollout needs two or more.
    if len(blocks) > 2:
        scores = rollout_matrix[:, 0].float() + TIE_BREAK_WEIGHT * scores
    token_indices = scores[:, 1 : 1 + candidate_count].topk(keep_count).indices
    input_indices = nn.functional.pad(token_indices + 1, (1, 0))  # includes the class token
    mask = None if valid is None else valid.gather(1, input_indices)[:, None, None, :]
    return blocks[-1](x.take_along_dim(input_indices[..., None], 1), mask), token_indices, x


def _compute_attention(
    block: Block, x: Tensor, mask: Tensor | None, query_count: int
) -> tuple[Tensor, Tensor]:
    """Compute the attention of the first `query_count` tokens of `x` in `block`.

    Returns:
        The weights (N, heads, query_count, 1 + L) and the values (N, heads, 1 + L, D / heads).
    """
    layer: Any = block.attn
    qkv = layer.qkv(block.norm1(x)).unflatten(-1, (3, layer.num_heads, -1))
    queries, keys, values = qkv.permute(2, 0, 3, 1, 4)
    scores = (queries[:, :, :query_count] @ keys.mT).float() * layer.scale
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    return scores.softmax(-1), values


def _add_residual(attention: Tensor) -> Tensor:
    """Average `attention` with the identity, which models the residual connection in rollout."""
    row_count, column_count = attention.shape[-2:]
    return (attention + torch.eye(row_count, column_count, device=attention.device)) / 2


def set_dropout(block: Any, rate: float) -> None:
    """Set dropout on the attention weights and residual branches, not the MLP's hidden layer."""
    block.attn.attn_drop = CpuOptimizedDropout(rate)
    block.attn.proj_drop = CpuOptimizedDropout(rate)
    block.mlp.drop2 = CpuOptimizedDropout(rate)


class SequenceEncoder(nn.Module):
    """The temporal or the video transformer, with its input projection.

    Args:
        input_width: Width of the input tokens.
        length: Number of input tokens, L.
        config: The transformer's dimensions.
        dropout: Dropout rate of the embeddings and the blocks.
    """

    def __init__(
        self, input_width: int, length: int, config: TransformerConfig, dropout: float
    ) -> None:
        super().__init__()
        self.width = config.width
        self.project = nn.Linear(input_width, config.width)
        self.class_token = nn.Parameter(torch.zeros(1, 1, config.width))
        self.positions = nn.Parameter(0.02 * torch.randn(1, 1 + length, config.width))
        self.dropout = nn.Dropout(dropout)
        mlp_ratio = (config.mlp_width + 0.5) / config.width  # timm truncates width * mlp_ratio
        norm_layer: Any = partial(nn.LayerNorm, eps=1e-6)
        blocks = [
            Block(config.width, config.head_count, mlp_ratio, qkv_bias=True, norm_layer=norm_layer)
            for _ in range(config.depth)
        ]
        self.blocks = nn.ModuleList(blocks)
        self.norm = nn.LayerNorm(config.width)
        for block in blocks:
            set_dropout(block, dropout)
        for layer in self.blocks.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.normal_(layer.bias, std=1e-6)

    def forward(self, x: Tensor, valid: Tensor, rollout: bool = False) -> Encoding:
        """Encode `x` (N, L, input_width), masking the tokens where `valid` (N, L) is False.

        Returns:
            The encoding, with the final norm applied to `summary`.
        """
        blocks: list[Any] = list(self.blocks)
        tokens, key_mask = self.embed_tokens(x, valid)
        encoding = encode_sequence(blocks, tokens, key_mask, rollout=rollout)
        return encoding._replace(summary=self.norm(encoding.summary))

    def embed_tokens(self, x: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """Project `x`, prepend the class token and add the position embeddings.

        Returns:
            The tokens (N, 1 + L, D) and their key mask (N, 1 + L). The class token is never
            masked, so the output is finite for a missing view.
        """
        x = torch.cat([self.class_token.expand(x.shape[0], -1, -1), self.project(x)], dim=1)
        return self.dropout(x + self.positions), nn.functional.pad(valid, (1, 0), value=True)
