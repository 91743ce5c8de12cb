"""Contour stills and videos."""

import io

import av
import numpy as np
import pytest

from echo_lightning.cardiac.beats import Beat
from echo_lightning.evaluation.reporting import contour_video
from echo_lightning.evaluation.reporting.contour_video import draw_contours, encode_contour_video
from echo_lightning.media import Header

HEADER = Header(6, 120, 160, fps=47.5)
FRAMES = np.full((6, 120, 160), 40, np.uint8)
CURVE = np.array([120, 100, np.nan, 60, 50, 80])


def create_disc(radius, label=1):
    rows, columns = np.indices(HEADER.shape)
    return (np.hypot(columns - 69.5, rows - 49.5) < radius) * np.uint8(label)


def measure_radius(image, scale):
    """Return the mean distance of the colored pixels from the disc's center, in source pixels."""
    weights = np.maximum(image[..., 0].astype(float) - image[..., 2] - 20, 0)
    rows, columns = (np.indices(weights.shape) + 0.5) / scale - 0.5
    return np.average(np.hypot(columns - 69.5, rows - 49.5), weights=weights)


def decode_video(content):
    with av.open(io.BytesIO(content)) as container:
        stream = container.streams.video[0]
        frames = list(container.decode(stream))
        images = [frame.to_ndarray(format="rgb24") for frame in frames]
        return images, (stream.codec_context.name, frames[0].format.name, stream.average_rate)


@pytest.mark.parametrize(("label", "color"), [(1, (255, 210, 63)), (3, (255, 140, 66))])
def test_contour_lies_on_mask_boundary(label, color):
    image = draw_contours(FRAMES[0], create_disc(30, label), HEADER, 480)
    assert image.shape == (360, 480, 3)
    assert measure_radius(image, scale=3) == pytest.approx(30, abs=0.2)
    pixels = image.reshape(-1, 3)
    assert pixels[pixels[:, 0].argmax()] == pytest.approx(color, abs=12)
    assert len(np.unique(pixels[:, 0])) > 20  # anti-aliasing


@pytest.mark.parametrize("label_map", [None, create_disc(0)])
@pytest.mark.parametrize("calibration", [{"spacing": (0.2, 0.4)}, {"pixel_aspect": 0.5}])
def test_still_has_square_pixels(label_map, calibration):
    image = draw_contours(FRAMES[0], label_map, Header(6, 120, 160, **calibration), 90)
    assert np.array_equal(image, np.full((90, 60, 3), 40))


def test_video_shows_contours_and_cursor_of_each_frame():
    label_maps = {index: create_disc(40 - 4 * index) for index in range(5)}
    content = encode_contour_video(FRAMES, label_maps, CURVE, "Area (cm²)", [Beat(0, 4)], HEADER)
    assert content.index(b"moov") < content.index(b"mdat")
    images, stream_format = decode_video(content)
    assert stream_format == ("h264", "yuv420p", 47.5)
    radii = [measure_radius(image[:360], scale=3) for image in images[:5]]
    assert radii == pytest.approx([40, 36, 32, 28, 24], abs=0.5)
    assert np.abs(images[5][:350].astype(int) - 40).max() < 20

    left, _, right, _ = contour_video.PLOT_MARGINS
    cursor_columns = [image[390:445, :, 2].mean(0).argmax() for image in images]
    assert cursor_columns == pytest.approx(np.linspace(left, 480 - right, 6), abs=1)


@pytest.mark.parametrize("curve", [[np.nan] * 3, [5.0] * 3, [1, np.inf, 2], [7.0]])
@pytest.mark.parametrize("shape", [(101, 333), (333, 41)])
def test_video_has_even_size_and_default_frame_rate(curve, shape):
    frames = [np.zeros(shape, np.uint8)] * len(curve)
    header = Header(len(curve), *shape)
    content = encode_contour_video(frames, {}, np.array(curve), "Volume", [], header)
    images, (_, _, fps) = decode_video(content)
    height, width, _ = images[0].shape
    assert (len(images), height % 2, width % 2, fps) == (len(curve), 0, 0, 30)
