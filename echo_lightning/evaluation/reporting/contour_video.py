"""Stills and videos of frames with their segmentation contours, drawn with OpenCV."""

import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d

from echo_lightning.cardiac.beats import Beat
from echo_lightning.cardiac.masks import ATRIUM, CAVITY, WALL
from echo_lightning.media import Frames, Header

Image = NDArray[np.uint8]
Color = tuple[int, int, int]  # RGB

CAVITY_COLOR = (0xFF, 0xD2, 0x3F)
OTHER_STRUCTURE_COLOR = (0xFF, 0x8C, 0x42)
PANEL_COLOR = (22, 26, 32)
GRID_COLOR = (70, 78, 90)
TEXT_COLOR = (200, 206, 214)
CURSOR_COLOR = (255, 255, 255)

VIDEO_IMAGE_SIZE = 480  # pixels along the longer edge
MIN_VIDEO_WIDTH = 320  # a narrower image is padded, so that the curve stays legible
PANEL_HEIGHT = 112
PLOT_MARGINS = (48, 28, 14, 24)  # left, top, right and bottom, in pixels
FONT_SCALE = 0.4
CONTOUR_SIGMA = 2.0  # of the smoothing along a contour, in pixels of the label map
FRACTIONAL_BITS = 4  # of OpenCV's fixed-point coordinates

DEFAULT_FPS = 30
ENCODER_OPTIONS = {"preset": "ultrafast", "crf": "22"}
BT601_COLORSPACE = 6  # FFmpeg's AVCOL_SPC_SMPTE170M, the matrix of OpenCV's YUV conversion


def draw_contours(frame: Image, label_map: Image | None, header: Header, max_size: int) -> Image:
    """Resize a frame to square pixels, and draw the contours of its structures.

    Args:
        frame: (H, W) grayscale pixels.
        label_map: (H, W) labels, or None to draw no contours.
        header: Provides the pixel aspect ratio. Its size is not used.
        max_size: The length in pixels of the result's longer edge.

    Returns:
        An (h, w, 3) RGB image.
    """
    width, height = _compute_display_size(frame.shape, header, max_size)
    # Bilinear interpolation is several times faster, and aliases little down to half the size.
    is_small = 2 * width < frame.shape[1] or 2 * height < frame.shape[0]
    interpolation = cv2.INTER_AREA if is_small else cv2.INTER_LINEAR
    resized_frame = cv2.resize(frame, (width, height), interpolation=interpolation)
    image = np.asarray(cv2.cvtColor(resized_frame, cv2.COLOR_GRAY2RGB), np.uint8)
    if label_map is None:
        return image

    scale = np.divide((width, height), label_map.shape[::-1])
    left, top, box_width, box_height = cv2.boundingRect(label_map)
    labels = label_map[top : top + box_height, left : left + box_width]
    for label, color in (
        (ATRIUM, OTHER_STRUCTURE_COLOR),
        (WALL, OTHER_STRUCTURE_COLOR),
        (CAVITY, CAVITY_COLOR),
    ):
        for contour in _trace_contours(labels == label):
            points = (contour + np.add((left, top), 0.5)) * scale - 0.5
            _draw_polyline(image, points, color, is_closed=True)
    return image


def encode_contour_video(
    frames: Sequence[Image] | Frames,
    label_maps: Mapping[int, Image],
    curve: NDArray[np.floating],
    curve_label: str,
    beats: Sequence[Beat],
    header: Header,
) -> bytes:
    """Encode frames with their contours, above a curve with a cursor at the current frame.

    Args:
        frames: (T, H, W) grayscale frames, which must be 0 outside the sector.
        label_maps: (H, W) labels by frame index. Other frames have no contours.
        curve: (T,) values, such as the cavity's volume. NaN leaves a gap.
        curve_label: The curve's name and unit. It is converted to ASCII.
        beats: The ED and ES frames to mark.
        header: Provides the frame rate and the pixel aspect ratio.

    Returns:
        An H.264 MP4 file that browsers play.
    """
    if not len(frames) or len(curve) != len(frames):
        raise ValueError(f"curve has {len(curve)} values, but there are {len(frames)} frames")
    image_width, image_height = _compute_display_size(frames[0].shape, header, VIDEO_IMAGE_SIZE)
    width = max(image_width + image_width % 2, MIN_VIDEO_WIDTH)
    height = image_height + image_height % 2 + PANEL_HEIGHT
    left = (width - image_width) // 2
    points = _compute_plot_points(curve, width)
    panel = _draw_panel(curve, points, curve_label, beats, width)

    def render_images() -> Iterator[Image]:
        canvas = np.zeros((height, width, 3), np.uint8)
        for index, frame in enumerate(frames):
            image = draw_contours(frame, label_maps.get(index), header, VIDEO_IMAGE_SIZE)
            canvas[:image_height, left : left + image_width] = image
            canvas[-PANEL_HEIGHT:] = panel
            _draw_vertical_line(canvas[-PANEL_HEIGHT:], points[index, 0], CURSOR_COLOR)
            _draw_marker(canvas[-PANEL_HEIGHT:], points[index], CURSOR_COLOR, radius=3)
            yield canvas

    return _encode_h264(render_images(), width, height, header.fps or DEFAULT_FPS)


def _compute_display_size(shape: tuple[int, ...], header: Header, max_size: int) -> tuple[int, int]:
    """Return the width and height in square pixels of an (H, W) frame, scaled to `max_size`."""
    extent = np.multiply(shape[::-1], header.pixel_size)
    width, height = np.maximum(np.rint(extent * max_size / extent.max()), 1)
    return int(width), int(height)


def _trace_contours(mask: NDArray[np.bool_]) -> Iterator[NDArray[np.float64]]:
    """Yield the smoothed (N, 2) boundary, as (x, y), of each component and each hole of `mask`."""
    if not mask.any():
        return
    contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
    for contour in contours:
        points = gaussian_filter1d(contour[:, 0].astype(float), CONTOUR_SIGMA, axis=0, mode="wrap")
        # OpenCV traces the centers of the edge pixels, half a pixel inside the boundary.
        tangents = np.roll(points, -1, axis=0) - np.roll(points, 1, axis=0)
        lengths = np.maximum(np.hypot(*tangents.T), 1e-9)[:, None]
        yield points + tangents[:, ::-1] * (-0.5, 0.5) / lengths


def _compute_plot_points(curve: NDArray[np.floating], width: int) -> NDArray[np.float64]:
    """Return the curve's (T, 2) panel coordinates. y is NaN where the curve is not finite."""
    left, top, right, bottom = PLOT_MARGINS
    is_finite = np.isfinite(curve)
    points = np.full((len(curve), 2), np.nan)
    points[:, 0] = np.linspace(left, width - right, len(curve))
    if is_finite.any():
        values = curve[is_finite]
        value_range = values.min(), values.max()
        points[is_finite, 1] = np.interp(values, value_range, (PANEL_HEIGHT - bottom, top))
    return points


def _draw_panel(
    curve: NDArray[np.floating],
    points: NDArray[np.float64],
    curve_label: str,
    beats: Sequence[Beat],
    width: int,
) -> Image:
    """Draw the static part of the plot: the label, the ED and ES marks, the range and the curve."""
    panel = np.full((PANEL_HEIGHT, width, 3), PANEL_COLOR, np.uint8)
    _draw_text(panel, curve_label, PLOT_MARGINS[0], 13, alignment=0)
    marks = sorted({mark for beat in beats for mark in ((beat.ed, "ED"), (beat.es, "ES"))})
    text_end = -np.inf
    for frame_index, phase in marks:
        x = points[frame_index, 0]
        _draw_vertical_line(panel, x, GRID_COLOR)
        if x - _measure_text(phase) / 2 > text_end:  # a label that would overlap is omitted
            _draw_text(panel, phase, x, PANEL_HEIGHT - 10, alignment=0.5)
            text_end = x + _measure_text(phase) / 2

    indices = np.flatnonzero(np.isfinite(curve))
    if not len(indices):
        return panel
    for index in {indices[curve[indices].argmin()], indices[curve[indices].argmax()]}:
        text = f"{curve[index]:.0f}" if abs(curve[index]) >= 10 else f"{curve[index]:.2g}"
        _draw_text(panel, text, PLOT_MARGINS[0] - 7, points[index, 1], alignment=1)
    for run in np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1):
        if len(run) == 1:
            _draw_marker(panel, points[run[0]], CAVITY_COLOR, radius=1)
        _draw_polyline(panel, points[run], CAVITY_COLOR)
    for frame_index, _ in marks:
        _draw_marker(panel, points[frame_index], OTHER_STRUCTURE_COLOR, radius=3)
    return panel


def _draw_polyline(image: Image, points: np.ndarray, color: Color, is_closed: bool = False) -> None:
    vertices = np.rint(points * 2**FRACTIONAL_BITS).astype(np.int32)
    cv2.polylines(image, [vertices], is_closed, color, 1, cv2.LINE_AA, FRACTIONAL_BITS)


def _draw_vertical_line(panel: Image, x: float, color: Color) -> None:
    _, top, _, bottom = PLOT_MARGINS
    _draw_polyline(panel, np.array([[x, top - 4], [x, PANEL_HEIGHT - bottom + 4]]), color)


def _draw_marker(panel: Image, point: np.ndarray, color: Color, radius: int) -> None:
    """Draw a disc at an (x, y) `point`, unless a coordinate is NaN."""
    if np.isfinite(point).all():
        center = np.rint(point * 2**FRACTIONAL_BITS).astype(int).tolist()
        scaled_radius = radius * 2**FRACTIONAL_BITS
        cv2.circle(panel, center, scaled_radius, color, cv2.FILLED, cv2.LINE_AA, FRACTIONAL_BITS)


def _measure_text(text: str) -> int:
    """Return the width of `text` in pixels."""
    return cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, FONT_SCALE, 1)[0][0]


def _draw_text(panel: Image, text: str, x: float, y: float, alignment: float) -> None:
    """Draw `text` centered on `y`, with the fraction `alignment` of its width left of `x`."""
    text = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    origin = round(x - alignment * _measure_text(text)), round(y + 4)
    cv2.putText(
        panel, text, origin, cv2.FONT_HERSHEY_SIMPLEX, FONT_SCALE, TEXT_COLOR, 1, cv2.LINE_AA
    )


def _encode_h264(images: Iterable[Image], width: int, height: int, fps: float) -> bytes:
    """Encode (height, width, 3) RGB images of even size as an MP4 file with its index first."""
    with TemporaryDirectory() as directory:
        path = Path(directory, "video.mp4")  # faststart reopens the file by name
        with av.open(path, "w", container_options={"movflags": "+faststart"}) as container:
            rate = Fraction(fps).limit_denominator(1001)
            stream = container.add_stream("libx264", rate=rate, options=dict(ENCODER_OPTIONS))
            assert isinstance(stream, av.VideoStream)
            codec = stream.codec_context
            codec.width = width
            codec.height = height
            codec.pix_fmt = "yuv420p"
            codec.colorspace = BT601_COLORSPACE
            codec.thread_count = 1
            for image in images:
                planes = np.asarray(cv2.cvtColor(image, cv2.COLOR_RGB2YUV_I420), np.uint8)
                container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, format="yuv420p")))
            container.mux(stream.encode())  # flushes the encoder
        return path.read_bytes()
