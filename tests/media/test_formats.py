"""Headers, orientations and containers as scanners and converters write them."""

import shutil
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
import scanner
import SimpleITK as sitk
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydicom import uid
from pydicom.tag import Tag

from echo_lightning import media
from echo_lightning.data.study import Recording
from echo_lightning.errors import UserError
from echo_lightning.media import volume
from echo_lightning.media.orientation import Orientation
from echo_lightning.phantom import Heart, Scan

RNG = np.random.default_rng(0)
FRAMES = Scan(Heart.random(RNG), "A4C", RNG, (96, 128)).render_frames(range(6))
FULL_REGION = (0, 0, 127, 95)


def read_all_frames(path):
    return media.read_frames(path, range(media.read_header(path).frame_count))


def compute_mean_error(path):
    """Return the mean absolute difference in gray levels between a file and `FRAMES`."""
    return np.abs(read_all_frames(path).astype(int) - FRAMES).mean()


def open_recording(path, **labels):
    return Recording("A4C", (path,), **labels).attach_header(media.read_header(path))


@pytest.mark.parametrize(
    ("start", "stop", "expected"),
    [(3, 5, range(2, 5)), (1, 6, range(6)), (0, 99, range(6)), (5, 2, range(6))],
)
def test_trim_selects_frames(start, stop, expected, tmp_path):
    path = scanner.write_dicom(tmp_path / "a", FRAMES, StartTrim=start, StopTrim=stop)
    recording = open_recording(path)
    assert np.array_equal(
        recording.read_frames(range(recording.header.frame_count)), FRAMES[expected]
    )


@pytest.mark.parametrize(("ed", "frame_count"), [(3, 4), (0, 6)])
def test_labels_of_trimmed_file_index_stored_frames(ed, frame_count, tmp_path):
    recording = open_recording(
        scanner.write_dicom(tmp_path / "a", FRAMES, StartTrim=3), ed=ed, es=5
    )
    assert recording.header.frame_count == frame_count
    assert np.array_equal(recording.read_frames([recording.ed, recording.es]), FRAMES[[ed, 5]])


@pytest.mark.parametrize(("pointer", "expected_fps"), [("FrameTime", 100), ("FrameTimeVector", 25)])
def test_frame_increment_pointer_selects_timing(pointer, expected_fps, tmp_path):
    tags = {"FrameTime": 10, "FrameTimeVector": [0] + [40] * 5}
    path = scanner.write_dicom(tmp_path / "a", FRAMES, FrameIncrementPointer=Tag(pointer), **tags)
    assert media.read_header(path).fps == expected_fps


def test_pixel_aspect_is_read_from_dicom_and_video(tmp_path):
    dicom_path = scanner.write_dicom(tmp_path / "a", FRAMES, PixelAspectRatio=[4, 5])
    video_path = tmp_path / "a.mp4"
    video_path.write_bytes(scanner.encode_video(FRAMES, pixel_aspect=Fraction(5, 4)))
    assert [media.read_header(path).pixel_size for path in (dicom_path, video_path)] == [
        (1.25, 1)
    ] * 2


@pytest.mark.parametrize(("offset", "representation"), [(0, 0), (-500, 1)])
def test_voi_window_sets_gray_levels(offset, representation, tmp_path):
    values = (np.rint(FRAMES * (1023 / 255)) + offset).astype("<i2")
    tags = {"BitsStored": 16, "HighBit": 15, "PixelRepresentation": representation}
    tags |= {"WindowCenter": 512 + offset, "WindowWidth": 1024, "PixelData": values.tobytes()}
    assert compute_mean_error(scanner.write_dicom(tmp_path / "a", FRAMES, "12-bit", **tags)) < 0.1


def test_negative_physical_delta_gives_spacing(tmp_path):
    regions = [scanner.create_region(FULL_REGION, (-0.3, 0.4))]
    path = scanner.write_dicom(tmp_path / "a", FRAMES, SequenceOfUltrasoundRegions=regions)
    assert media.read_header(path).spacing == pytest.approx((0.3, 0.4))


@pytest.mark.parametrize("color_space", ["YBR_FULL_422", "RGB"])
def test_jpeg_ignores_planar_configuration(color_space, tmp_path):
    tags = {"PlanarConfiguration": 1, "PhotometricInterpretation": color_space}
    assert compute_mean_error(scanner.write_dicom(tmp_path / "a", FRAMES, "jpeg", **tags)) < 2


@pytest.mark.parametrize("syntax", [uid.MPEG2MPML, uid.MPEG4HP41])
def test_mpeg_inside_dicom_decodes(syntax, tmp_path):
    assert compute_mean_error(scanner.write_mpeg_dicom(tmp_path / "a", FRAMES, syntax)) < 3


@pytest.mark.parametrize("order", [1, -1])
def test_dual_screen_is_rejected_in_either_region_order(order, tmp_path):
    regions = [scanner.create_region((0, 0, 63, 95)), scanner.create_region((64, 0, 127, 95))][
        ::order
    ]
    with pytest.raises(UserError, match="more than one picture"):
        media.read_header(
            scanner.write_dicom(tmp_path / "a", FRAMES, SequenceOfUltrasoundRegions=regions)
        )


@pytest.mark.parametrize(
    "tags",
    [
        {"ImageType": ["ORIGINAL", "PRIMARY", "", "0011"]},
        {
            "SequenceOfUltrasoundRegions": [
                scanner.create_region(FULL_REGION),
                scanner.create_region((20, 9, 100, 90), data_type=2),
            ]
        },
    ],
)
def test_header_reports_color_doppler(tags, tmp_path):
    assert (
        "Doppler" in media.read_header(scanner.write_dicom(tmp_path / "a", FRAMES, **tags)).warning
    )


def test_spatial_volumes_are_rejected_or_flagged(tmp_path):
    four_dimensional = np.stack([FRAMES] * 3)
    tifffile.imwrite(tmp_path / "a.tif", four_dimensional, imagej=True, metadata={"axes": "TZYX"})
    for path in (
        tmp_path / "a.tif",
        scanner.write_volume(tmp_path / "a.nii", four_dimensional),
        scanner.write_dicom(tmp_path / "a", FRAMES, SOPClassUID=uid.EnhancedUSVolumeStorage),
        scanner.write_dicom(
            tmp_path / "b", FRAMES, FrameIncrementPointer=Tag("SliceLocationVector")
        ),
    ):
        with pytest.raises(UserError, match="3D or 4D volume"):
            media.read_header(path)
    isotropic_path = scanner.write_volume(tmp_path / "b.nii", FRAMES, spacing=(0.5, 0.5, 0.6))
    assert "3D volume" in media.read_header(isotropic_path).warning


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".nrrd", ".mha", ".mhd"])
@pytest.mark.parametrize("axes", [(), (0,), (1,), (0, 1)])
def test_direction_matrix_orients_frames(suffix, axes, tmp_path, monkeypatch):
    monkeypatch.setattr(volume, "CHUNK_PIXELS", 4 * FRAMES[0].size)
    path = scanner.write_volume(tmp_path / f"a{suffix}", FRAMES, flipped_axes=axes)
    assert compute_mean_error(path) == 0


def test_transposed_volume_is_oriented_with_its_spacing(tmp_path):
    image = sitk.ReadImage(scanner.write_volume(tmp_path / "a.nrrd", FRAMES, (0.3, 0.5), (0,)))
    sitk.WriteImage(sitk.PermuteAxes(image, [1, 0, 2]), tmp_path / "b.nrrd")
    assert compute_mean_error(tmp_path / "b.nrrd") == 0
    assert media.read_header(tmp_path / "b.nrrd").spacing == pytest.approx((0.3, 0.5))


def test_ras_identity_is_not_rotated(tmp_path):
    image = sitk.GetImageFromArray(FRAMES)
    image.SetDirection((-1, 0, 0, 0, -1, 0, 0, 0, 1))  # nibabel's default, as ITK reports it
    sitk.WriteImage(image, tmp_path / "a.nii")
    assert compute_mean_error(tmp_path / "a.nii") == 0


@given(st.builds(Orientation, st.booleans(), st.booleans(), st.booleans()), st.integers(0, 11))
def test_orientation_moves_points_with_pixels(orientation, value):
    stored = np.arange(12).reshape(3, 4)
    displayed = orientation.orient_image(stored)
    point = np.array([value % 4, value // 4])
    displayed_point = orientation.orient_points(point, displayed.shape)
    x, y = displayed_point
    assert displayed[y, x] == value
    assert np.array_equal(orientation.restore_points(displayed_point, displayed.shape), point)
    assert np.array_equal(orientation.restore_image(displayed), stored)


@pytest.mark.parametrize(
    ("name", "pixels", "is_vector"),
    [
        ("fourth_axis.nii.gz", FRAMES[:, None], False),
        ("rgb.nii.gz", np.repeat(FRAMES[..., None], 3, axis=3), True),
        ("unit_range.nii.gz", FRAMES / np.float32(255), False),
        ("slicer.seq.nrrd", np.moveaxis(FRAMES, 0, 2)[None], True),
    ],
    ids=["fourth axis", "RGB", "0 to 1", "Slicer sequence"],
)
def test_volume_layouts_give_same_frames(name, pixels, is_vector, tmp_path, monkeypatch):
    monkeypatch.setattr(volume, "CHUNK_PIXELS", 4 * FRAMES[0].size)
    path = scanner.write_volume(tmp_path / name, pixels, is_vector=is_vector)
    assert compute_mean_error(path) == 0


def test_tiff_pages_are_frames_and_only_imagej_units_calibrate(tmp_path):
    first_page, *other_pages = map(Image.fromarray, FRAMES)
    first_page.save(tmp_path / "a.tif", save_all=True, append_images=other_pages, dpi=(96, 96))
    metadata = {"axes": "TYX", "unit": "mm", "finterval": 0.02}
    tifffile.imwrite(tmp_path / "b.tif", FRAMES, imagej=True, resolution=(2, 4), metadata=metadata)
    assert media.read_header(tmp_path / "a.tif") == media.Header(6, 96, 128)
    assert media.read_header(tmp_path / "b.tif") == media.Header(6, 96, 128, 50, (0.5, 0.25))
    assert compute_mean_error(tmp_path / "a.tif") == compute_mean_error(tmp_path / "b.tif") == 0


def test_unsupported_file_error_names_format(tmp_path):
    (tmp_path / "report").write_bytes(b"%PDF-1.4\n")
    (tmp_path / "heart.vol").write_bytes(b"KRETZFILE 1.0")
    shutil.make_archive(tmp_path / "export", "zip", tmp_path, "report")
    for name, cause in {"report": "PDF", "heart.vol": "VOL", "export.zip": "ZIP archive"}.items():
        with pytest.raises(UserError, match=cause):
            media.read_header(tmp_path / name)


def test_dicom_frames_are_read_without_loading_entire_file(tmp_path):
    path = scanner.write_dicom(tmp_path / "a", np.tile(FRAMES, (100, 1, 1)))
    tracemalloc.start()
    frame_count = sum(1 for _ in media.iter_frames(path, range(600)))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert frame_count == 600
    assert peak_bytes < path.stat().st_size / 5
