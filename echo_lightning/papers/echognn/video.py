"""The video encoder: a 3D convolutional network that computes an embedding for each frame.

It dominates EchoGNN's run time, so each block reorders its operations into a cheaper equivalent.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from echo_lightning.nn.cpu_layers import CpuOptimizedDropout

PATCH_VOLUME = 3 * 3 * 3
PIXELS_PER_CHUNK = 2**15  # small enough for their patches to fit in the CPU cache
MAX_TIME_CHUNKS = 8  # limits the memory of the patches on a GPU


class VideoEncoder(nn.Module):
    """Residual blocks, spatial average pooling, a linear layer and a positional encoding."""

    def __init__(
        self, widths: Sequence[int], embedding_width: int, channel_dropout: float, dropout: float
    ) -> None:
        super().__init__()
        self.blocks = nn.Sequential(
            *(
                ResidualBlock(in_channels, out_channels, channel_dropout)
                for in_channels, out_channels in pairwise([1, *widths])
            )
        )
        self.project = nn.Linear(widths[-1], embedding_width)
        self.dropout = CpuOptimizedDropout(dropout)

    def forward(self, clips: Tensor) -> tuple[Tensor, Tensor]:
        """Encode (N, T, S, S) standardized frames.

        Returns:
            (N, T, embedding_width) embeddings, and the last block's (N, T, C, G, G) feature maps.
        """
        x = clips[..., None].permute(0, 4, 1, 2, 3)  # (N, 1, T, S, S), with channels-last strides
        feature_maps = self.blocks(x).transpose(1, 2)
        embeddings = self.project(feature_maps.mean((3, 4))).relu()
        _, frame_count, width = embeddings.shape
        positional_encoding = create_positional_encoding(frame_count, width, embeddings.device)
        return self.dropout(embeddings + positional_encoding.to(embeddings)), feature_maps


class ResidualBlock(nn.Module):
    """dropout(ELU(pool(BN(convolution(x)) + shortcut(x)))), where pool is a 2×2 spatial mean."""

    def __init__(self, in_channels: int, out_channels: int, dropout: float) -> None:
        super().__init__()
        self.convolution: Any = nn.Conv3d(in_channels, out_channels, 3, padding=1)
        self.norm: Any = nn.BatchNorm3d(out_channels)
        self.shortcut: Any = nn.Conv3d(in_channels, out_channels, 1)
        self.dropout = nn.Dropout3d(dropout)
        self.to(memory_format=torch.channels_last_3d)

    def forward(self, x: Tensor) -> Tensor:
        """Map (N, in_channels, T, H, W) to (N, out_channels, T, H // 2, W // 2)."""
        if not self.training:
            x = self._apply_fused_convolution(x, self.norm.running_mean, self.norm.running_var)
        elif x.shape[1] == 1 and type(self.norm) is nn.BatchNorm3d:  # excludes SyncBatchNorm
            with torch.autocast(x.device.type, enabled=False):
                mean, variance = self._update_batch_statistics(x)
            x = self._apply_fused_convolution(x, mean, variance)
        else:
            features = _convolve_clips(
                x, self.convolution.weight, self.convolution.bias, stride=1, padding=1
            )
            x = _pool_frames(self.norm(features)) + self.shortcut(_pool_frames(x))
        return self.dropout(functional.elu(x, inplace=True))

    def _apply_fused_convolution(self, x: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """Compute the block up to its activation, from the batch normalization's statistics.

        With those fixed, every step is affine: a 2×2 box filter and one strided kernel suffice.
        """
        scale = self.norm.weight * (variance + self.norm.eps).rsqrt()
        kernel = self.convolution.weight * scale.view(-1, 1, 1, 1, 1)
        kernel[:, :, 1, 1, 1] += self.shortcut.weight.flatten(1)
        bias = self.norm.bias + self.shortcut.bias + scale * (self.convolution.bias - mean)
        smoothed = _pool_frames(x, stride=1, padding=1)
        return _convolve_clips(smoothed, kernel, bias, stride=2, padding=0)

    def _update_batch_statistics(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and variance of `convolution(x)`, and update the running statistics.

        The convolution is not computed. For a kernel w, the statistics are w·m + b and wᵀCw, where
        m and C are the mean and covariance of the input's patches. That is faster only for the
        first block, whose patches have 27 values and need no gradient.
        """
        kernel = self.convolution.weight.flatten(1)
        patch_mean, patch_covariance = _compute_patch_moments(x[:, 0])
        mean = kernel @ patch_mean.to(kernel) + self.convolution.bias
        if x.is_cuda:  # the terms of wᵀCw nearly cancel, so a TF32 product is too inexact
            kernel = kernel.double()
        variance = ((kernel @ patch_covariance.to(kernel)) * kernel).sum(1).clamp(min=0).to(mean)
        unbiased_variance = variance.detach() * x.numel() / (x.numel() - 1)
        self.norm.running_mean.lerp_(mean.detach(), self.norm.momentum)
        self.norm.running_var.lerp_(unbiased_variance, self.norm.momentum)
        return mean, variance


def create_positional_encoding(
    frame_count: int, width: int, device: torch.device | None = None
) -> Tensor:
    """Return a (frame_count, width) encoding: sines in even channels, cosines in odd channels."""
    frequencies = 10000 ** (-torch.arange(0, width, 2, device=device) / width)
    angles = torch.arange(frame_count, device=device)[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)[:, :width]


def _convolve_clips(x: Tensor, kernel: Tensor, bias: Tensor, stride: int, padding: int) -> Tensor:
    """Apply a 3×3×3 kernel to (N, C, T, H, W), keeping T. `stride` and `padding` are spatial."""
    if x.shape[2] != 2:
        return functional.conv3d(x, kernel, bias, (1, stride, stride), (1, padding, padding))
    # Stack the two frames as channels of a 2D convolution. That skips the third of the work that
    # is on temporal padding, and avoids a oneDNN bug: wrong bfloat16 gradients for two-frame clips.
    previous, current, following = kernel.unbind(2)
    kernel_2d = torch.cat([torch.cat([current, following], 1), torch.cat([previous, current], 1)])
    stacked_frames = x.permute(0, 3, 4, 2, 1).flatten(3).permute(0, 3, 1, 2)  # (N, 2·C, H, W)
    output = functional.conv2d(stacked_frames, kernel_2d, bias.repeat(2), stride, padding)
    return (
        output.unflatten(1, (2, -1))
        .transpose(1, 2)
        .contiguous(memory_format=torch.channels_last_3d)
    )


def _pool_frames(x: Tensor, stride: int = 2, padding: int = 0) -> Tensor:
    """Apply 2×2 average pooling to each frame. Torch's 3D pooling would not keep channels last."""
    frames = functional.avg_pool2d(x.transpose(1, 2).flatten(0, 1), 2, stride, padding)
    return frames.unflatten(0, (x.shape[0], -1)).transpose(1, 2)


@torch.no_grad()
def _compute_patch_moments(clips: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (27,) mean and (27, 27) covariance of the 3×3×3 patches of (N, T, H, W) clips."""
    padded = functional.pad(clips.to(torch.promote_types(clips.dtype, torch.float32)), (1,) * 6)
    patches = padded.unfold(1, 3, 1).unfold(2, 3, 1).unfold(3, 3, 1)
    patches = patches.permute(4, 5, 6, 0, 1, 2, 3)  # (3, 3, 3, N, T, H, W)
    if clips.is_cpu and not torch.compiler.is_compiling():
        frames_per_chunk = max(PIXELS_PER_CHUNK // clips[0, 0].numel(), 1)
        chunks = [chunk for clip in patches.unbind(3) for chunk in clip.split(frames_per_chunk, 3)]
    else:  # the number of operations must not depend on the batch size
        chunks = list(patches.chunk(MAX_TIME_CHUNKS, dim=4))
    patch_sum = padded.new_zeros(PATCH_VOLUME)
    outer_product_sum = padded.new_zeros(PATCH_VOLUME, PATCH_VOLUME)
    for chunk in chunks:
        columns = chunk.reshape(PATCH_VOLUME, -1)
        patch_sum += columns.sum(1)
        outer_product_sum.addmm_(columns, columns.T)
    mean = patch_sum / clips.numel()
    return mean, outer_product_sum / clips.numel() - mean.outer(mean)
