"""Recognition of a clip's view and orientation with the bundled classifier."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from echo_lightning.data.sampling import Inputs
from echo_lightning.data.transforms import resize_frames
from echo_lightning.inference.clips import OTHER_VIEW
from echo_lightning.media import Frames
from echo_lightning.media.orientation import Orientation
from echo_lightning.nn.view_classifier import CLASSES, IMAGE_SIZE, ViewClassifier
from echo_lightning.nn.weights import read_state_dict
from echo_lightning.weights import VIEW_CLASSIFIER_PATH

RECOGNIZED_VIEWS = CLASSES[:2]
MIRRORED_CLASS_ORDER = [2, 3, 0, 1, 4]  # the index in `CLASSES` of each class's mirror image
FRAME_COUNT = 6
# Real examples of other views are not in the training data, so the classifier underrates them.
# With this factor on their odds, the apical validation recordings are all below 0.3, and 94% of
# them are below the second limit.
OTHER_VIEW_ODDS_FACTOR = 10
MAX_CERTAIN_OTHER_PROBABILITY = 0.15
MIRRORED_PRIOR_ODDS = 0.1  # half of the training images are mirrored, but few real ones are


class Recognition(NamedTuple):
    """A recognized view.

    Attributes:
        view: `A4C`, `A2C` or `other`.
        confidence: The probability of that view.
        flips: The flips that give an apical view the standard orientation.
        is_uncertain: Whether an apical result may be another view, which the model's own quality
            checks are to decide.
    """

    view: str
    confidence: float
    flips: Orientation = Orientation()
    is_uncertain: bool = False


def can_recognize_views(inputs: Inputs) -> bool:
    """Return whether the classifier knows every view that a model takes."""
    return set(inputs.views) <= set(RECOGNIZED_VIEWS)


def recognize_view(frames: Frames) -> Recognition:
    """Classify a clip from (N, H, W) evenly spaced frames that are cropped to their sector."""
    indices = np.unique(np.linspace(0, len(frames) - 1, FRAME_COUNT).round().astype(int))
    images = torch.from_numpy(resize_frames(frames[indices], (IMAGE_SIZE, IMAGE_SIZE)))[:, None]
    upright = _classify_images(images / 255)
    if upright.view != OTHER_VIEW:
        return upright
    inverted = _classify_images(images.flip(2) / 255)
    if inverted.view == OTHER_VIEW:
        return upright
    return inverted._replace(flips=replace(inverted.flips, flip_y=True))


def _classify_images(images: torch.Tensor) -> Recognition:
    """Recognize the view of (N, 1, S, S) images in 0-1, and whether they are mirrored."""
    probabilities = _predict_probabilities(images)
    other_weight = OTHER_VIEW_ODDS_FACTOR * probabilities[-1]
    other_probability = float(other_weight / (other_weight + probabilities[:-1].sum()))
    if other_probability > 0.5:
        return Recognition(OTHER_VIEW, other_probability)
    # (standard or mirrored, view)
    weights = probabilities[:-1].reshape(2, -1) * [[1], [MIRRORED_PRIOR_ODDS]]
    view_index = int(weights.sum(0).argmax())
    return Recognition(
        RECOGNIZED_VIEWS[view_index],
        confidence=float((1 - other_probability) * weights[:, view_index].sum() / weights.sum()),
        flips=Orientation(flip_x=bool(weights[:, view_index].argmax())),
        is_uncertain=other_probability > MAX_CERTAIN_OTHER_PROBABILITY,
    )


@torch.no_grad()
def _predict_probabilities(images: torch.Tensor) -> np.ndarray:
    """Return the probability of each of `CLASSES`, over (N, 1, S, S) images and their mirrors."""
    logits, mirrored_logits = _load_classifier()(torch.cat([images, images.flip(3)])).chunk(2)
    return (logits + mirrored_logits[:, MIRRORED_CLASS_ORDER]).mean(0).div(2).softmax(0).numpy()


@cache
def _load_classifier() -> ViewClassifier:
    with torch.random.fork_rng(devices=[]):  # the initialization must not advance the caller's
        classifier = ViewClassifier()
    classifier.load_state_dict(read_state_dict(VIEW_CLASSIFIER_PATH))
    return classifier.eval().to(memory_format=torch.channels_last)
