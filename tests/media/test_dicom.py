"""DICOM encodings, calibration and timing, and the rejection of invalid files."""

import io
from pathlib import Path

import numpy as np
import pydicom.data
import pytest
import scanner
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydicom import encaps, examples

from echo_lightning import media
from echo_lightning.errors import UserError
from echo_lightning.phantom import Heart, Scan

RNG = np.random.default_rng(0)
FRAMES = Scan(Heart.random(RNG), "A4C", RNG, (96, 128)).render_frames(range(4))
FULL_REGION = (0, 0, 127, 95)


@pytest.mark.parametrize("encoding", scanner.DICOM_ENCODINGS)
def test_dicom_encodings_decode_to_same_gray_levels(encoding, tmp_path):
    path = scanner.write_dicom(tmp_path / "IM_0001", FRAMES, encoding)
    assert media.read_header(path) == media.Header(4, 96, 128)
    error = abs(media.read_frames(path, [3, 1, 1]).astype(int) - FRAMES[[3, 1, 1]])
    if encoding == "jpeg":
        assert error.mean() < 2
    else:
        assert error.max() == 0


@pytest.mark.parametrize("suffix", scanner.CONTAINER_SUFFIXES)
def test_containers_decode_in_displayed_orientation(suffix, tmp_path):
    path = scanner.write_container(tmp_path / f"clip{suffix}", FRAMES)
    assert (media.read_header(path).frame_count, media.read_header(path).shape) == (4, (96, 128))
    assert media.read_frames(path, range(4)).flags.c_contiguous  # OpenCV requires contiguous arrays
    assert abs(media.read_frames(path, range(4)).astype(int) - FRAMES).mean() < 4


def rewrite_fragments(path, fragments_per_frame, has_offset_table):
    """Store the compressed frames of the DICOM file at `path` in another fragment layout."""
    dataset = pydicom.dcmread(path)
    frames = [*encaps.generate_frames(dataset.PixelData, number_of_frames=dataset.NumberOfFrames)]
    dataset.PixelData = encaps.encapsulate(frames, fragments_per_frame, has_offset_table)
    dataset.save_as(path)


@given(
    encoding=st.sampled_from(["jpeg", "jpeg-ls"]),
    fragments_per_frame=st.integers(1, 3),
    has_offset_table=st.booleans(),
    indices=st.lists(st.integers(0, 3), min_size=1),
)
def test_frames_do_not_depend_on_fragment_layout(
    tmp_path_factory, encoding, fragments_per_frame, has_offset_table, indices
):
    path = scanner.write_dicom(tmp_path_factory.mktemp("dicom") / "a", FRAMES, encoding)
    expected = media.read_frames(path, range(4))
    rewrite_fragments(path, fragments_per_frame, has_offset_table)
    assert np.array_equal(media.read_frames(path, indices), expected[indices])


@pytest.mark.parametrize(
    ("encoding", "layout"),
    [
        ("MONOCHROME2", None),
        ("RGB", None),
        ("jpeg", (1, True)),
        ("jpeg", (1, False)),
        ("jpeg", (3, True)),
        ("jpeg-ls", (1, False)),
    ],
)
def test_reading_two_frames_skips_the_other_frames(encoding, layout, tmp_path, monkeypatch):
    path = scanner.write_dicom(tmp_path / "a", np.tile(FRAMES, (10, 1, 1)), encoding)
    if layout:
        rewrite_fragments(path, *layout)
    byte_counts = []

    class CountingReader(io.BufferedReader):
        def read(self, size=-1):
            data = super().read(size)
            byte_counts.append(len(data))
            return data

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", lambda path, mode: CountingReader(io.FileIO(path)))
        frames = media.read_frames(path, [21, 39])
    assert abs(frames.astype(int) - FRAMES[[1, 3]]).mean() < 2
    assert 2 / 50 < sum(byte_counts) / path.stat().st_size < 4 / 40


def test_lossless_jpeg_decodes():
    path = pydicom.data.get_testdata_file("SC_rgb_jpeg_gdcm.dcm", download=False)
    assert media.read_frames(Path(path), [0])[0, 0, 0] == 76  # pure red


@pytest.mark.parametrize(
    ("regions", "expected_spacing"),
    [
        (
            [
                scanner.create_region((0, 60, 127, 95), spatial_format=3),
                scanner.create_region((0, 0, 127, 59)),
            ],
            (0.3, 0.3),
        ),
        (
            [
                scanner.create_region((9, 9, 20, 20), (1, 1)),
                scanner.create_region(FULL_REGION, (0.2, 0.4)),
            ],
            (0.2, 0.4),
        ),
        ([scanner.create_region((0, 0, 255, 191))], None),
        ([scanner.create_region(FULL_REGION, (0, 0))], None),
        ([], None),
    ],
)
def test_spacing_comes_from_largest_valid_2d_region(regions, expected_spacing, tmp_path):
    path = scanner.write_dicom(tmp_path / "a.dcm", FRAMES, SequenceOfUltrasoundRegions=regions)
    assert media.read_header(path).spacing == (expected_spacing and pytest.approx(expected_spacing))


def test_pixel_spacing_lists_rows_first(tmp_path):
    path = scanner.write_dicom(tmp_path / "a.dcm", FRAMES, PixelSpacing=[0.5, 0.25])
    assert media.read_header(path).spacing == (0.25, 0.5)


def test_calibration_of_resized_real_cine_is_ignored():
    header = media.read_header(examples.get_path("ybr_color"))
    assert (header.frame_count, header.spacing, header.region) == (30, None, None)
    assert header.fps == pytest.approx(30, abs=0.01)


@pytest.mark.parametrize(
    ("tags", "expected_fps"),
    [
        ({"FrameTime": 20, "CineRate": 30}, 50),
        ({"FrameTimeVector": [0, 20, 30, 25], "RecommendedDisplayFrameRate": 9}, 40),
        ({"FrameTime": 0, "CineRate": 30}, 30),
        ({}, None),
    ],
)
def test_frame_rate_prefers_acquisition_timing(tags, expected_fps, tmp_path):
    assert (
        media.read_header(scanner.write_dicom(tmp_path / "a", FRAMES, **tags)).fps == expected_fps
    )


@pytest.mark.parametrize("encoding", ["MONOCHROME2", "jpeg", "rle", "jpeg-ls", "jpeg2000"])
def test_truncated_dicom_is_rejected_without_quoting_header(encoding, tmp_path):
    path = scanner.write_dicom(tmp_path / "a", FRAMES, encoding)
    content = path.read_bytes()
    for length in np.random.default_rng(0).integers(140, len(content) - 200, 8):
        path.write_bytes(content[:length])
        with pytest.raises(UserError, match=r"damaged|no image") as exception_info:
            media.read_header(path)
        assert scanner.PATIENT_NAME not in str(exception_info.value)


def test_oversized_file_is_rejected_before_decoding(tmp_path):
    long_path = scanner.write_dicom(tmp_path / "long", FRAMES, NumberOfFrames=10_001)
    wide_path = scanner.write_dicom(tmp_path / "wide", FRAMES, Rows=60_000, Columns=60_000)
    png_path = tmp_path / "wide.png"
    Image.new("1", (5000, 5000)).save(png_path)
    png_path.write_bytes(png_path.read_bytes()[:200])  # decoding would raise a different error
    for path in (long_path, wide_path, png_path):
        with pytest.raises(UserError, match="exceeds the limit"):
            media.read_header(path)


def test_text_files_and_playlists_are_rejected(tmp_path):
    scanner.write_container(tmp_path / "a.avi", FRAMES)
    for name, text in (
        ("notes.txt", "words\n" * 500),
        ("list", "ffconcat version 1.0\nfile a.avi"),
    ):
        (tmp_path / name).write_text(text)
        with pytest.raises(UserError, match="not a video"):
            media.read_header(tmp_path / name)
