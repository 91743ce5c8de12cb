"""Detection of ED and ES with the bundled segmenter, for models that take only those frames."""

from dataclasses import replace
from functools import cache

import torch

from echo_lightning import weights
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.study import Study
from echo_lightning.errors import require
from echo_lightning.inference import preprocessing
from echo_lightning.inference.clips import Clip
from echo_lightning.papers.unet import UNet


def needs_phases(clip: Clip, inputs: Inputs) -> bool:
    """Return whether a model requires the ED and ES of an unlabeled apical cine."""
    return (
        inputs.frame_sampler.requires_phases
        and clip.view in ("A4C", "A2C")
        and clip.header.frame_count > 2
        and not clip.labeled_frames
    )


def label_phases(clip: Clip) -> tuple[Clip, str]:
    """Return an inspected clip with the ED and ES of its first beat, and a warning or "".

    Raises:
        UserError: If no beat is found.
    """
    model = _load_segmenter()
    study = Study(clip.id, "", None, (clip,))
    study, _ = preprocessing.load_study(study, model.inputs, model.metadata.appearance)
    (inference,) = model.infer_sample(next(preprocessing.iter_batches(study, model.inputs)))
    beats, warning = inference.beats
    require(beats, f"ED and ES were not found ({warning}); set ed and es in a manifest")
    return replace(clip, ed=beats[0].ed, es=beats[0].es), warning


@cache
def _load_segmenter() -> UNet:
    with torch.random.fork_rng(devices=[]):  # the initialization must not advance the caller's
        return UNet.load_from_checkpoint(weights.APICAL_LV, map_location="cpu").eval()
