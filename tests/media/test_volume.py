"""Reading and writing NIfTI and MetaImage volumes."""

import numpy as np
import pytest
import scanner

from echo_lightning import media
from echo_lightning.errors import UserError
from echo_lightning.media import volume

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 20, 30)).astype(np.float32)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.mhd"])
def test_axes_and_anisotropic_spacing_round_trip(tmp_path, name):
    volume.write_volume(tmp_path / name, PIXELS, spacing=(0.5, 0.25))
    assert media.read_header(tmp_path / name) == media.Header(3, 20, 30, spacing=(0.5, 0.25))
    assert np.array_equal(media.read_frames(tmp_path / name, [2, 0]), PIXELS[[2, 0]])


@pytest.mark.parametrize(
    ("name", "data_file_name"), [("a.nii", "a.nii"), ("a.nii.gz", "a.nii.gz"), ("a.mhd", "a.raw")]
)
def test_truncated_volume_is_rejected(tmp_path, name, data_file_name):
    volume.write_volume(tmp_path / name, PIXELS, spacing=(1, 1))
    (tmp_path / data_file_name).write_bytes((tmp_path / data_file_name).read_bytes()[:-200])
    with pytest.raises(UserError, match=r"damaged \(truncated"):
        media.read_header(tmp_path / name)


def test_values_above_255_are_rejected(tmp_path):
    volume.write_volume(tmp_path / "a.nii", PIXELS * 4, spacing=(1, 1))
    with pytest.raises(UserError, match="rescale to 0-255"):
        media.read_frames(tmp_path / "a.nii", [0])


@pytest.mark.parametrize("text", ["fast", "0", "nan"])
def test_invalid_frame_rate_is_rejected(tmp_path, text):
    metadata = {volume.FRAME_RATE_KEY: text}
    volume.write_cine(tmp_path / "a.nrrd", np.uint8(PIXELS), media.Header(3, 20, 30), metadata)
    with pytest.raises(UserError, match=f"must be a positive number, got '{text}'"):
        media.read_header(tmp_path / "a.nrrd")


def test_scaling_of_float_frames_does_not_depend_on_requested_indices(tmp_path):
    pixels = np.stack([np.full((8, 8), level, np.float32) for level in (0.8, 200)])
    path = scanner.write_volume(tmp_path / "a.nii", pixels)
    assert media.read_frames(path, [0, 1])[:, 0, 0].tolist() == [1, 200]
    assert media.read_frames(path, [0])[0, 0, 0] == 1
