"""Reader and writer for video containers, based on PyAV or decord.

No decoder stays open after an iteration ends, so the process is safe to fork.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import av
import filetype
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from echo_lightning.errors import UserError, require
from echo_lightning.media.header import Frame, Frames, Header, validate_size
from echo_lightning.media.orientation import Orientation
from echo_lightning.media.pixels import create_frame

Decoder = Literal["pyav", "decord"]
VIDEO_SUFFIXES = (".avi", ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".gif", ".mpeg", ".mpg", ".wmv")
# Without this list, FFmpeg would also render a text file, or follow a playlist to other files.
ALLOWED_FORMATS = "avi,mov,matroska,gif,mpeg,mpegts,mpegvideo,m4v,h264,hevc,asf,flv,ogg,webp_pipe"
ARCHIVE_EXTENSIONS = ("zip", "gz", "tar", "7z", "rar", "bz2", "xz")


def read_header(path: Path, embedded_video: bytes | None = None) -> Header:
    """Read the header, and verify the packet count: FFmpeg raises no error for a truncated file.

    Args:
        path: The video file.
        embedded_video: A video stream extracted from `path`, to read instead of the file.
    """
    with _open_container(path, embedded_video) as container:
        stream = container.streams.video[0]
        require(stream.codec_context, _format_damage_message(path, "unknown codec"))
        shape = stream.codec_context.height, stream.codec_context.width
        validate_size(path, stream.frames, *shape)
        frame_count = _count_frames(container, path)
        validate_size(path, frame_count, *shape)

        # FFmpeg reads still images with its "pipe" formats, which report a default 25 fps.
        has_frame_rate = stream.average_rate and "pipe" not in container.format.name
        fps = float(stream.average_rate or 0) if has_frame_rate else None
        pixel_aspect = float(stream.sample_aspect_ratio or 1)
        if container.format.name.startswith(("mov", "matroska")):
            # The rotation is available only in the side data of a decoded frame.
            first_frame = next(iter_frames(path, [0], embedded_video=embedded_video))
            height, width = first_frame.gray.shape
            if (height, width) != shape:
                pixel_aspect = 1 / pixel_aspect
            shape = height, width
        return Header(frame_count, *shape, fps, pixel_aspect=pixel_aspect)


def iter_frames(
    path: Path, indices: Sequence[int], color: bool = False, embedded_video: bytes | None = None
) -> Iterator[Frame]:
    """Decode frames with PyAV in their displayed orientation, stopping after the last index.

    Args:
        path: The video file.
        indices: Frame indices, in strictly increasing order.
        color: Whether to also return RGB pixels.
        embedded_video: A video stream extracted from `path`, to read instead of the file.
    """
    pending_indices = set(indices)
    with _open_container(path, embedded_video) as container:
        stream = container.streams.video[0]
        # Threading is slower for small frames, and DataLoader workers already use every core.
        stream.codec_context.thread_count = 1
        stream.codec_context.options = {"err_detect": "explode"}  # disables error concealment
        indexed_frames: Iterator[tuple[int, av.VideoFrame]]
        if stream.codec_context.codec.intra_only:  # other frames can be skipped without decoding
            packets = (packet for packet in container.demux(stream) if packet.size)
            indexed_frames = (
                (index, frame)
                for index, packet in enumerate(packets)
                if index in pending_indices
                for frame in stream.decode(packet)
            )
        else:
            indexed_frames = enumerate(container.decode(stream))

        reformatters = {"gray": VideoReformatter()}
        if color:
            reformatters["rgb24"] = VideoReformatter()
        orientation = None
        frame_sizes = set()
        for index, frame in indexed_frames:
            if index not in pending_indices:
                continue
            frame_sizes.add((frame.width, frame.height))
            if len(frame_sizes) > 1:
                raise UserError(_format_damage_message(path, f"the size changes at frame {index}"))
            orientation = orientation or _get_orientation(frame)
            images = (
                reformatter.reformat(frame, format=pixel_format, threads=1).to_ndarray()
                for pixel_format, reformatter in reformatters.items()
            )
            yield Frame(*map(orientation.orient_image, images))
            pending_indices.remove(index)
            if not pending_indices:
                return
    if pending_indices:
        cause = f"frame {min(pending_indices)} does not decode"
        raise UserError(_format_damage_message(path, cause))


def iter_frames_with_decord(path: Path, indices: Sequence[int]) -> Iterator[Frame]:
    """Decode the frames at the increasing `indices` with the optional decord package."""
    require(find_spec("decord"), "--data.decoder decord requires the package: pip install decord")
    import decord  # deferred, because importing it before CUDA initializes can crash the process

    selected_indices = set(indices)
    try:
        reader = decord.VideoReader(str(path), num_threads=1)
        require(
            indices[-1] < len(reader),
            _format_damage_message(path, f"frame {indices[-1]} does not decode"),
        )
        # Seeking in decord is many times slower than sequential reading.
        for index in range(indices[-1] + 1):
            frame = reader.next()
            if index in selected_indices:
                # At some small widths, decord interprets the row padding as extra channels.
                channel_count = frame.shape[2]
                require(
                    channel_count == 3,
                    f"{path}: decord returned {channel_count} channels instead of 3; use "
                    "--data.decoder pyav",
                )
                yield create_frame(frame.asnumpy())
    except (decord.DECORDError, RuntimeError) as error:
        raise UserError(_format_damage_message(path, "decord cannot decode it")) from error


def write_video(path: Path, frames: Frames, fps: int) -> None:
    """Write (T, H, W) grayscale frames as Motion JPEG, the codec of the EchoNet datasets."""
    with av.open(path, "w") as container:
        stream = container.add_stream("mjpeg", rate=fps, options={"qmin": "3", "qmax": "3"})
        assert isinstance(stream, av.VideoStream)
        codec = stream.codec_context
        codec.height, codec.width = frames.shape[1:]
        codec.pix_fmt = "yuvj420p"
        codec.thread_count = 1
        reformatter = VideoReformatter()
        for pixels in frames:
            gray_frame = av.VideoFrame.from_ndarray(pixels, format="gray")
            yuv_frame = reformatter.reformat(gray_frame, format="yuvj420p", threads=1)
            container.mux(stream.encode(yuv_frame))
        container.mux(stream.encode())  # flushes the encoder


def _count_frames(container: InputContainer, path: Path) -> int:
    """Count the displayed frames without decoding. Raise `UserError` if packets are missing."""
    stream = container.streams.video[0]
    packet_count = 0
    intact_count = 0
    discarded_count = 0  # the edit list of a trimmed MP4 marks packets to discard
    last_timestamp = None
    for packet in container.demux(stream):
        if packet.size:
            packet_count += 1
            intact_count += not packet.is_corrupt
            discarded_count += packet.is_discard
            last_timestamp = packet.dts

    expected_count = max(stream.frames, 1)
    if container.format.name == "avi" and last_timestamp == expected_count - 1:
        expected_count = packet_count  # an AVI header also counts dropped frames
    require(
        intact_count >= expected_count,
        _format_damage_message(path, f"{intact_count} of {stream.frames} frames are intact"),
    )
    return intact_count - discarded_count


def _get_orientation(frame: av.VideoFrame) -> Orientation:
    """Convert the frame's display matrix. `frame.rotation` would omit a reflection."""
    side_data: Any = frame.side_data.get("DISPLAYMATRIX")
    if not side_data:
        return Orientation()
    display_matrix = np.frombuffer(side_data, np.int32).reshape(3, 3)
    return Orientation.from_matrix(display_matrix[:2, :2].T.astype(float))


@contextmanager
def _open_container(path: Path, embedded_video: bytes | None) -> Iterator[InputContainer]:
    """Open `embedded_video`, or else `path`. Convert FFmpeg errors to `UserError`."""
    source: Any = path.absolute() if embedded_video is None else io.BytesIO(embedded_video)
    options = {"format_whitelist": ALLOWED_FORMATS}
    try:
        with av.open(source, "r", container_options=options) as container:
            require(container.streams.video, _format_damage_message(path, "no video stream"))
            yield container
    except av.FFmpegError as error:
        # This reader is the fallback, so it also receives files of every unsupported format.
        if embedded_video is None and path.suffix.lower() not in VIDEO_SUFFIXES:
            raise UserError(_format_unsupported_message(path)) from error
        raise UserError(_format_damage_message(path, str(error.strerror).lower())) from error


def _format_unsupported_message(path: Path) -> str:
    """Return an error message that names the file's format, by signature or else by suffix."""
    extension = filetype.guess_extension(path) or path.suffix.lower().removeprefix(".")
    if extension in ARCHIVE_EXTENSIONS:
        return f"{path}: the file is a {extension.upper()} archive; extract it first"
    format_name = extension.upper() or "unknown"
    return f"{path}: not a video, image or DICOM file in a supported format (got {format_name})"


def _format_damage_message(path: Path, cause: str) -> str:
    return f"{path}: the video is damaged ({cause}); replace it or remove it from the dataset"
