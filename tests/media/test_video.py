"""Video decoding: frame order, orientation, damaged files and memory use."""

import mmap
import sys
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from echo_lightning import media
from echo_lightning.errors import UserError
from echo_lightning.media import video

GRAY_LEVELS = np.arange(40) * 6  # a unique gray level identifies each frame


@pytest.fixture(scope="module", params=["mjpeg.avi", "h264.mp4"])
def gray_ramp_video(request, tmp_path_factory):
    """A video of 40 uniform frames with the values of `GRAY_LEVELS`."""
    path = tmp_path_factory.mktemp("video") / request.param
    frames = np.broadcast_to(GRAY_LEVELS[:, None, None], (40, 32, 112)).astype(np.uint8, order="C")
    if path.suffix == ".avi":
        video.write_video(path, frames, fps=25)
        return path
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=25, options={"crf": "1"})
        stream.codec_context.height, stream.codec_context.width = 32, 112
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="gray")))
        container.mux(stream.encode())
    return path


def test_non_utf8_metadata_is_ignored(tmp_path):
    path = tmp_path / "a.avi"
    video.write_video(path, np.zeros((3, 16, 16), np.uint8), fps=25)
    path.write_bytes(path.read_bytes().replace(b"Lavf", "Läßt".encode("latin-1")))
    assert media.read_header(path).frame_count == 3


def test_width_that_decord_decodes_incorrectly_is_rejected(tmp_path):
    pytest.importorskip("decord")
    path = tmp_path / "a.avi"
    video.write_video(path, np.zeros((3, 16, 48), np.uint8), fps=25)
    with pytest.raises(UserError, match=r"decord returned \d+ channels instead of 3"):
        media.read_frames(path, [0], "decord")


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
@pytest.mark.parametrize("quarter_turns", range(4))
@pytest.mark.parametrize("mirrored", [False, True])
def test_display_matrix_rotates_and_mirrors_frames(tmp_path, suffix, quarter_turns, mirrored):
    stored = np.arange(6, dtype=np.uint8).reshape(2, 3).repeat(16, 0).repeat(16, 1) * 40
    path = tmp_path / f"a{suffix}"
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=25, options={"crf": "1"})
        stream.codec_context.height, stream.codec_context.width = stored.shape
        stream.set_display_rotation(90 * quarter_turns, hflip=mirrored)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(stored, format="gray")))
        container.mux(stream.encode())
    expected = np.rot90(stored, quarter_turns)[:, :: -1 if mirrored else 1]
    assert media.read_header(path).shape == expected.shape
    assert np.abs(media.read_frames(path, [0])[0] - expected.astype(int)).max() <= 3


def test_avi_with_dropped_frame_is_accepted(tmp_path):
    path = tmp_path / "a.avi"
    with av.open(path, "w") as container:
        stream = container.add_stream("mjpeg", rate=25)
        codec = stream.codec_context
        codec.height, codec.width = 16, 16
        codec.pix_fmt = "yuvj420p"
        for timestamp in (0, 1, 2, 4, 5):
            frame = av.VideoFrame.from_ndarray(
                np.full((16, 16), 9 * timestamp, np.uint8), format="gray"
            )
            frame.pts = timestamp
            container.mux(stream.encode(frame))
    assert media.read_header(path).frame_count == 5
    assert media.read_frames(path, [3, 4]).mean((1, 2)) == pytest.approx([36, 45], abs=2)


def test_header_reports_size_and_frame_rate(gray_ramp_video):
    assert media.read_header(gray_ramp_video) == media.Header(
        frame_count=40, height=32, width=112, fps=25
    )


@given(indices=st.lists(st.integers(0, 39), min_size=1, max_size=8))
def test_frames_are_returned_in_requested_order(gray_ramp_video, indices):
    assert media.read_frames(gray_ramp_video, indices).mean((1, 2)) == pytest.approx(
        GRAY_LEVELS[indices], abs=2
    )


def test_decord_matches_pyav(gray_ramp_video):
    pytest.importorskip("decord")
    expected = media.read_frames(gray_ramp_video, [30, 2, 17], "pyav")
    actual = media.read_frames(gray_ramp_video, [30, 2, 17], "decord")
    assert np.abs(expected.astype(int) - actual).max() <= 2


def test_out_of_range_frame_index_raises(gray_ramp_video):
    with pytest.raises(UserError, match="frame 40 does not decode"):
        media.read_frames(gray_ramp_video, [39, 40])


@pytest.fixture
def noise_video(tmp_path):
    """The path of a random-noise video, and the byte offset of each frame's packet."""
    path = tmp_path / "noise.avi"
    video.write_video(
        path, np.random.default_rng(0).integers(0, 255, (20, 64, 64), np.uint8), fps=50
    )
    with av.open(path) as container:
        return path, [packet.pos for packet in container.demux() if packet.size]


@pytest.mark.parametrize(
    "damage", ["between frames", "in the last frame", "zeroed frames", "text", "empty"]
)
def test_damage_is_detected_without_decoding(noise_video, damage):
    path, offsets = noise_video
    content = path.read_bytes()
    damaged_contents = {
        "between frames": content[: offsets[10] - 8],
        "in the last frame": content[: offsets[-1] + 100],
        "zeroed frames": content[: offsets[5] - 8]
        + bytes(offsets[8] - offsets[5])
        + content[offsets[8] - 8 :],
        "text": b"<html>Not found</html>",
        "empty": b"",
    }
    path.write_bytes(damaged_contents[damage])
    with pytest.raises(UserError, match=r"noise\.avi: the video is damaged"):
        media.read_header(path)


def test_corrupt_frame_raises_instead_of_being_concealed(noise_video):
    path, offsets = noise_video
    content = bytearray(path.read_bytes())
    content[offsets[3] + 800 : offsets[3] + 1200] = b"\xff\xd9" * 200
    path.write_bytes(content)
    with pytest.raises(UserError, match="damaged"):
        media.read_frames(path, [3])


def test_real_containers_decode_to_their_last_frame(real_data_directory):
    videos = {
        path.suffix.lower(): path for path in sorted((real_data_directory / "pocus").rglob("*.*"))
    }
    for suffix in (".mp4", ".avi", ".mpeg", ".gif", ".mov"):
        header = media.read_header(videos[suffix])
        frames = media.read_frames(videos[suffix], [0, header.frame_count - 1])
        assert frames.shape == (2, header.height, header.width)


@pytest.mark.skipif(sys.platform != "linux", reason="requires /proc")
@pytest.mark.parametrize("decoder", ["pyav", "decord"])
def test_repeated_reads_do_not_leak_memory(decoder, tmp_path):
    pytest.importorskip(decoder.removeprefix("py"))
    path = tmp_path / "long.avi"
    resident_bytes = []
    video.write_video(
        path, np.random.default_rng(0).integers(256, size=(1000, 64, 64), dtype=np.uint8), 50
    )
    for _ in range(2):
        for start in range(60):
            media.read_frames(path, range(start, start + 16), decoder)
        resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
        resident_bytes.append(resident_pages * mmap.PAGESIZE)
    assert resident_bytes[1] - resident_bytes[0] < 20e6  # leaking the videos would use 240 MB
