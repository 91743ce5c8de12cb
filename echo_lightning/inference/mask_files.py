"""The correction loop: mask volumes for an annotation tool, and the user's edits of them."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from echo_lightning import media
from echo_lightning.console import print_rank_zero
from echo_lightning.errors import require
from echo_lightning.evaluation.structures import LabelMap
from echo_lightning.inference.clips import Clip
from echo_lightning.media import segmentation_file

MASK_DIRECTORY_NAME = "masks"
MASK_SUFFIXES = (".nrrd", ".nii", ".nii.gz", ".mha")
CLIP_ID_PATTERN = re.compile(r"clip-[0-9a-f]+(-copy\d+)?")


def write_mask_volume(
    directory: Path, clip: Clip, label_maps: Mapping[int, LabelMap], labels: Collection[int]
) -> None:
    """Write `<id>.seg.nrrd` with a segment for each of `labels`, in the file's geometry."""
    header = _read_file_header(clip)
    volume = _restore_file_geometry(clip, label_maps.items(), header)
    path = directory / f"{clip.id}.seg.nrrd"
    segmentation_file.write_segmentation(path, volume, header, sorted(labels))


def write_image_volume(directory: Path, clip: Clip, frames: media.Frames) -> None:
    """Write `<id>.nrrd` from the (T, H, W) result of `read_for_display`, like the mask volume."""
    header = _read_file_header(clip)
    volume = _restore_file_geometry(clip, enumerate(frames), header)
    segmentation_file.write_image_volume(directory / f"{clip.id}.nrrd", volume, header)


def read_corrections(path: Path, clip: Clip) -> dict[int, LabelMap]:
    """Read a mask volume as label maps of the cropped clip, for each frame that is traced."""
    volume = segmentation_file.read_segmentation(path, _read_file_header(clip))
    label_maps = {}
    for frame in range(clip.header.frame_count):
        labels = clip.flips.orient_image(volume[clip.get_file_index(frame)])
        if clip.sector:  # a tracing may extend beyond the sector, as a prediction may
            labels = clip.sector.crop_to_box(labels[None])[0]
        if labels.any():
            label_maps[frame] = labels
    require(label_maps, f"{path}: every frame is blank; trace the ventricle, or remove the file")
    return label_maps


def find_mask_files(directory: Path, clip_ids: Collection[str]) -> dict[str, Path]:
    """Return the mask volume of each clip that has one under `directory`, by clip id.

    A mask volume's name contains its clip's id. `<id>.nrrd` is the image, and is ignored.

    Raises:
        UserError: If a clip has two mask volumes, or no clip has any.
    """
    require(directory.is_dir(), f"--masks {directory}: no such directory")
    paths_by_id = defaultdict(list)
    unmatched_names = []
    image_ids = set()
    for path in sorted(directory.rglob("*")):
        name = path.name.lower()
        match = CLIP_ID_PATTERN.search(name)
        if name.startswith(".") or not name.endswith(MASK_SUFFIXES):
            continue
        if match and name == f"{match[0]}.nrrd":
            image_ids.add(match[0])
        elif match and match[0] in clip_ids:
            paths_by_id[match[0]].append(path)
        else:
            unmatched_names.append(path.name)
    require(
        paths_by_id,
        f"--masks {directory} has no mask volume for these files; each needs the name that "
        f"analyze gave it, such as {min(clip_ids)}.seg.nrrd",
    )
    for clip_id, paths in paths_by_id.items():
        names = " and ".join(str(path.relative_to(directory)) for path in paths)
        require(len(paths) == 1, f"--masks {directory} has {names} for {clip_id}; keep one")
    if unpaired_ids := sorted((image_ids & set(clip_ids)) - paths_by_id.keys()):
        print_rank_zero(
            f"Files that are taken as images, and ignored: {len(unpaired_ids):,}, such as "
            f"{unpaired_ids[0]}.nrrd. The name of a mask volume ends in .seg.nrrd."
        )
    if unmatched_names:
        print_rank_zero(
            f"Mask volumes that belong to none of the files: {len(unmatched_names):,}, such as "
            f"{unmatched_names[0]}"
        )
    return {clip_id: path for clip_id, (path,) in paths_by_id.items()}


def _read_file_header(clip: Clip) -> media.Header:
    """Return the header of the clip's untrimmed and uncropped file, or of its stills together."""
    header = media.read_header(clip.files[0])
    frame_count = header.frame_count * len(clip.files)
    return replace(header, frame_count=frame_count, spacing=clip.header.spacing)


def _restore_file_geometry(
    clip: Clip, images: Iterable[tuple[int, LabelMap]], header: media.Header
) -> media.Frames:
    """Undo the clip's trim, crop and flips on images by frame index. Other frames are 0."""
    volume = np.zeros((header.frame_count, *header.shape), np.uint8)
    for frame, image in images:
        screen = clip.sector.restore_screen(image) if clip.sector else image
        volume[clip.get_file_index(frame)] = clip.flips.restore_image(screen)
    return volume
