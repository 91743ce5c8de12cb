"""Prototypes: learned class-specific vectors that are compared with the frozen encoder's tokens.

At the `patches` level a sequence is a frame's patches; at the `frames` level, a video's frames.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from echo_lightning.papers.gemtrans.network import GEMTransEncoder
from echo_lightning.papers.gemtrans.transformer import encode_sequence, encode_top_tokens

LOCAL_PROTOTYPES_PER_CLASS = {"patches": 8, "frames": 4}  # compared with the selected tokens
GLOBAL_PROTOTYPES_PER_CLASS = 4  # compared with the class token
PROTOTYPE_WIDTH = 192
DEFAULT_PATCH_FRACTION = 81 / 196
MAX_SELECTED_FRAMES = 8

# The concentration losses measure distance in cells of this grid, whatever the model's grid size.
REFERENCE_GRID_SIZE = 14
MAX_VARIANCE = 1
MIN_CENTER_DISTANCE = 2
VARIANCE_WEIGHT = 0.1
PROXIMITY_WEIGHT = 0.5


class SelectedTokens(NamedTuple):
    """The M most attended tokens of each of N sequences."""

    values: Tensor  # (N, 1 + M, width), the class token first
    token_indices: Tensor  # (N, M) indices in the sequence
    valid: Tensor  # (N, M) False for padding
    sequence_length: int
    source_indices: Tensor  # (N, 3) sample, view and frame of each sequence; (N, 2) for videos


class PrototypeOutput(NamedTuple):
    """The class logits of B studies, and the local prototypes' similarity to their N sequences."""

    logits: Tensor  # (B, classes)
    similarity: Tensor  # (N, prototypes, sequence length); zero at unselected tokens
    source_indices: Tensor  # as in `SelectedTokens`


@torch.no_grad()
def select_tokens(
    encoder: GEMTransEncoder, frames: Tensor, valid: Tensor, patch_fraction: float
) -> dict[str, SelectedTokens]:
    """Select the most attended tokens at the `patches` and `frames` levels.

    Args:
        encoder: The trained encoder.
        frames: (B, K, T, S, S) standardized clips.
        valid: (B, K, T), False for padded frames and missing views.
        patch_fraction: Fraction of each frame's patches to select.
    """
    spatial = encoder.spatial
    patch_count = spatial.grid_size**2
    keep_count = max(round(patch_fraction * patch_count), 1)
    values, indices, last_block_input = encode_top_tokens(
        spatial.blocks, spatial.embed_patches(frames[valid]), None, keep_count, patch_count
    )
    patch_tokens = SelectedTokens(
        spatial.vit.norm(values), indices, indices >= 0, patch_count, valid.nonzero()
    )

    temporal = encoder.temporal
    frame_count = valid.shape[2]
    has_view = valid.any(2)
    embeddings = spatial.vit.norm(encode_sequence(spatial.blocks[-1:], last_block_input).summary)
    padded = embeddings.new_zeros(*valid.shape, spatial.width).index_put((valid,), embeddings)
    clips = encoder.create_frame_tokens(padded, valid)[has_view]
    tokens, key_mask = temporal.embed_tokens(clips, valid[has_view])
    values, indices, _ = encode_top_tokens(
        list(temporal.blocks), tokens, key_mask, min(MAX_SELECTED_FRAMES, frame_count), frame_count
    )
    is_valid_token = valid[has_view].gather(1, indices)
    frame_tokens = SelectedTokens(
        temporal.norm(values), indices, is_valid_token, frame_count, has_view.nonzero()
    )
    return {"patches": patch_tokens, "frames": frame_tokens}


class Prototypes(nn.Module):
    """The prototype classifier of one level. Prototypes are indexed in class-major order.

    Args:
        level: `patches` or `frames`.
        width: Width of the encoder's tokens at that level.
        class_count: Number of classes.
    """

    def __init__(self, level: str, width: int, class_count: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, PROTOTYPE_WIDTH)
        self.local = nn.Parameter(
            torch.rand(class_count, LOCAL_PROTOTYPES_PER_CLASS[level], PROTOTYPE_WIDTH)
        )
        # The global prototypes. The attribute name is a checkpoint key.
        self.whole = nn.Parameter(
            torch.rand(class_count, GLOBAL_PROTOTYPES_PER_CLASS, PROTOTYPE_WIDTH)
        )

    @classmethod
    def from_state_dict(cls, level: str, state: dict[str, Tensor]) -> Self:
        """Restore the module, inferring its dimensions from the tensors in `state`."""
        with torch.device("meta"):  # random initialization would advance the global RNG
            prototypes = cls(level, state["project.weight"].shape[1], len(state["local"]))
        prototypes.load_state_dict(state, assign=True)
        return prototypes

    def forward(self, tokens: SelectedTokens) -> PrototypeOutput:
        """Classify each study by the mean of its sequences' local and global logits."""
        class_count = len(self.local)
        with torch.autocast(tokens.values.device.type, enabled=False):  # avoid cancellation error
            x = self.project(tokens.values.to(self.local)).sigmoid()
            similarity = _compute_similarity(x[:, 1:], self.local) * tokens.valid[:, None]
            local_logits = _compute_class_logits(similarity.amax(2), class_count)
            global_similarity = _compute_similarity(x[:, :1], self.whole)[..., 0]
            sequence_logits = local_logits + _compute_class_logits(global_similarity, class_count)
            # (B, N): 1 where the sequence belongs to the study.
            membership = functional.one_hot(tokens.source_indices[:, 0]).T.to(sequence_logits)
            logits = membership @ sequence_logits / (2 * membership.sum(1, keepdim=True))
        token_indices = tokens.token_indices[:, None].expand_as(similarity)
        zeros = similarity.new_zeros(*similarity.shape[:2], tokens.sequence_length)
        dense_similarity = zeros.scatter(2, token_indices, similarity)
        return PrototypeOutput(logits, dense_similarity, tokens.source_indices)


def compute_concentration_losses(output: PrototypeOutput, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Regularize the similarity maps of the true class's P patch prototypes.

    Args:
        output: The output of the `patches` level.
        labels: (B,) int64 class indices.

    Returns:
        The weighted penalties on each map's spatial variance above `MAX_VARIANCE`, and on pairs
        of maps whose centers are closer than `MIN_CENTER_DISTANCE`.
    """
    similarity = output.similarity.unflatten(1, (output.logits.shape[1], -1))
    sequence_labels = labels[output.source_indices[:, 0]]
    maps = similarity[torch.arange(len(similarity)), sequence_labels]  # (N, P, G × G)
    _, prototype_count, patch_count = maps.shape
    grid_size = round(patch_count**0.5)
    coordinates = torch.arange(grid_size).to(maps) * REFERENCE_GRID_SIZE / grid_size
    grid = torch.cartesian_prod(coordinates, coordinates)
    weights = maps / maps.sum(2, keepdim=True)
    centers = (weights[..., None] * grid).sum(2)
    variance = (weights[..., None] * (grid - centers[:, :, None]).square()).sum(2).mean(2)
    first, second = torch.triu_indices(prototype_count, prototype_count, 1)
    distances = (centers[:, first] - centers[:, second]).norm(dim=2)
    variance_loss = VARIANCE_WEIGHT * (variance - MAX_VARIANCE).relu().mean()
    proximity_loss = PROXIMITY_WEIGHT * (MIN_CENTER_DISTANCE - distances).relu().mean()
    return variance_loss, proximity_loss


def _compute_similarity(x: Tensor, prototypes: Tensor) -> Tensor:
    """Return log((d + 1) / (d + 0.0001)), (N, P, L), where d is the squared distance.

    `x` is (N, L, PROTOTYPE_WIDTH), and `prototypes` is flattened to P vectors.
    """
    vectors = prototypes.flatten(0, 1)
    squared_distance = (
        vectors.square().sum(1)[:, None] - 2 * vectors @ x.mT + x.square().sum(2)[:, None]
    ).relu()
    return ((squared_distance + 1) / (squared_distance + 1e-4)).log()


def _compute_class_logits(similarity: Tensor, class_count: int) -> Tensor:
    """Sum similarities with weight +1 for a prototype's class and -0.5 for every other class."""
    class_similarity = similarity.unflatten(1, (class_count, -1)).sum(2)
    return 1.5 * class_similarity - 0.5 * class_similarity.sum(1, keepdim=True)
