"""Synthetic scanner exports: screens with text and an ECG, in each encoding and container."""

import io

import av
import cv2
import numpy as np
import SimpleITK as sitk
from PIL import Image
from pydicom import Dataset, dcmread, encaps, uid
from pydicom.dataset import FileMetaDataset
from pydicom.pixels import convert_color_space

from echo_lightning.media import video, volume

PATIENT_NAME = "Quillfeather"  # fictitious
DICOM_ENCODINGS = (
    "MONOCHROME2",
    "MONOCHROME1",
    "12-bit",
    "RGB",
    "planar",
    "YBR_FULL",
    "YBR_FULL_422",
    "PALETTE COLOR",
    "jpeg",
    "jpeg-ls",
    "jpeg2000",
    "rle",
    "deflated",
    "no-file-meta",
)
LOSSLESS_SYNTAXES = {
    "jpeg-ls": uid.JPEGLSLossless,
    "jpeg2000": uid.JPEG2000Lossless,
    "rle": uid.RLELossless,
}
CONTAINER_SUFFIXES = (".avi", ".mp4", ".rotated.mov", ".gif", ".nii.gz")


def create_screens(frames, shape, corner=(0, 0), scale=1.0, background=0):
    """Paste frames into screens with a title bar, patient name, gray bar, depth marks and ECG.

    Args:
        frames: (T, h, w) ultrasound frames.
        shape: The (H, W) of the screen.
        corner: The (x, y) position of the frames' top left corner.
        scale: The factor by which the frames are resized.
        background: The gray level of the screen.

    Returns:
        (T, H, W) screens.
    """
    screens = np.full((len(frames), *shape), background, np.uint8)
    left, top = corner
    height, width = shape
    for index, (frame, canvas) in enumerate(zip(frames, screens, strict=True)):
        frame = cv2.resize(frame, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        canvas[top : top + frame.shape[0], left : left + frame.shape[1]] = frame
        canvas[: height // 25] = 70
        font_scale = height / 900
        cv2.putText(
            canvas,
            f"{PATIENT_NAME} 1961-02-03",
            (8, height // 30),
            0,
            font_scale,
            255,
            1,
            cv2.LINE_AA,
        )
        cv2.putText(
            canvas, f"HR 72  {index:03}", (4, height // 8), 0, font_scale, 255, 1, cv2.LINE_AA
        )
        gray_bar = canvas[height // 5 : height // 2, -width // 40 : -4]
        gray_bar[:] = np.linspace(255, 0, len(gray_bar))[:, None]
        canvas[height // 2 :: 20, -8:-4] = 255
        x = np.arange(10, 10 + (width - 20) * (index + 1) // len(frames))
        y = height * (0.975 - 0.02 * np.sin(x / 9) ** 15)
        cv2.polylines(canvas, [np.column_stack([x, y]).astype(np.int32)], False, 200, 2)
    return screens


def create_region(box, spacing=(0.3, 0.3), spatial_format=1, data_type=1):
    """Create an item of SequenceOfUltrasoundRegions.

    Args:
        box: The inclusive (left, top, right, bottom) pixel bounds.
        spacing: The (x, y) pixel spacing in mm.
        spatial_format: RegionSpatialFormat: 1 for a 2D image, 3 for a spectral Doppler trace.
        data_type: RegionDataType: 1 for tissue, 2 for color flow.
    """
    item = Dataset()
    item.RegionSpatialFormat = spatial_format
    item.RegionDataType = data_type
    for name, value in zip(("MinX0", "MinY0", "MaxX1", "MaxY1"), box, strict=True):
        setattr(item, f"RegionLocation{name}", value)
    units = (3, 3) if spatial_format == 1 else (4, 7)  # (cm, cm), or (seconds, cm/s)
    item.PhysicalUnitsXDirection, item.PhysicalUnitsYDirection = units
    item.PhysicalDeltaX = spacing[0] / 10
    item.PhysicalDeltaY = spacing[1] / 10
    return item


def write_dicom(path, frames, encoding="MONOCHROME2", **tags):
    """Write (T, H, W) frames in one of `DICOM_ENCODINGS` with extra `tags`, and return `path`."""
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.SOPClassUID = uid.UltrasoundMultiFrameImageStorage
    dataset.SOPInstanceUID = uid.generate_uid()
    dataset.Modality = "US"
    dataset.PatientName = f"{PATIENT_NAME}^Ada"
    dataset.PatientID = f"{PATIENT_NAME}-7"
    dataset.InstitutionName = f"{PATIENT_NAME} Clinic"
    rgb = np.repeat(frames[..., None], 3, axis=3)
    if encoding in ("RGB", "planar"):
        dataset.set_pixel_data(rgb, "RGB", 8)
    elif encoding in ("YBR_FULL", "YBR_FULL_422", "jpeg"):
        color_space = "YBR_FULL" if encoding == "YBR_FULL" else "YBR_FULL_422"
        dataset.set_pixel_data(convert_color_space(rgb, "RGB", "YBR_FULL"), color_space, 8)
    elif encoding == "12-bit":
        dataset.set_pixel_data(np.rint(frames * (4095 / 255)).astype(np.uint16), "MONOCHROME2", 12)
    elif encoding in ("MONOCHROME1", "PALETTE COLOR"):
        dataset.set_pixel_data(255 - frames, encoding, 8)
    else:
        dataset.set_pixel_data(frames, "MONOCHROME2", 8)
    if encoding == "planar":
        dataset.PlanarConfiguration = 1
        dataset.PixelData = rgb.transpose(0, 3, 1, 2).tobytes()
    if encoding == "PALETTE COLOR":
        for channel in ("Red", "Green", "Blue"):
            dataset.add_new(f"{channel}PaletteColorLookupTableDescriptor", "US", [256, 0, 16])
            levels = 257 * np.arange(255, -1, -1, dtype="<u2")
            dataset.add_new(f"{channel}PaletteColorLookupTableData", "OW", levels.tobytes())
    if encoding == "jpeg":
        dataset.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
        dataset.PixelData = encaps.encapsulate([_encode_jpeg(frame) for frame in rgb])
    if encoding in LOSSLESS_SYNTAXES:
        dataset.compress(LOSSLESS_SYNTAXES[encoding])
    if encoding == "deflated":
        dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    dataset.update(tags)
    if encoding == "no-file-meta":  # no preamble and no transfer syntax
        del dataset.file_meta
        dataset.save_as(path, implicit_vr=True, little_endian=True)
    else:
        dataset.save_as(path, enforce_file_format=True)
    return path


def write_container(path, frames, fps=50):
    """Write (T, H, W) frames in the format that the suffix of `path` selects, and return `path`."""
    if path.suffix == ".avi":
        video.write_video(path, frames, fps)
    elif path.suffix == ".gz":
        volume.write_volume(path, frames, (0.3, 0.3))
    elif path.suffix == ".gif":
        first_image, *other_images = map(Image.fromarray, frames)
        first_image.save(path, save_all=True, append_images=other_images, duration=1000 // fps)
    else:
        with av.open(path, "w") as file:
            stream = file.add_stream("libx264", fps, {"crf": "18", "preset": "veryfast"})
            if ".rotated" in path.name:
                frames = np.rot90(frames, -1, (1, 2))
                stream.set_display_rotation(90)
            stream.codec_context.height, stream.codec_context.width = frames.shape[1:]
            for frame in frames:
                file.mux(stream.encode(av.VideoFrame.from_ndarray(frame.copy(), format="gray")))
            file.mux(stream.encode())
    return path


def encode_video(frames, codec="libx264", container_format="mp4", pixel_aspect=None):
    """Return gray (T, H, W) or RGB (T, H, W, 3) frames as a video file's bytes, at 50 fps."""
    buffer = io.BytesIO()
    options = {"crf": "16", "preset": "veryfast"} if codec == "libx264" else {"qmax": "2"}
    with av.open(buffer, "w", format=container_format) as file:
        stream = file.add_stream(codec, 50, options)
        stream.codec_context.height, stream.codec_context.width = frames.shape[1:3]
        if pixel_aspect:
            stream.codec_context.sample_aspect_ratio = pixel_aspect
        for frame in np.ascontiguousarray(frames):
            pixel_format = "rgb24" if frame.ndim == 3 else "gray"
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format=pixel_format)))
        file.mux(stream.encode())
    return buffer.getvalue()


def write_mpeg_dicom(path, frames, syntax):
    """Write a DICOM file with an MPEG-2 or H.264 stream in three fragments, and return `path`."""
    if syntax == uid.MPEG2MPML:
        stream = encode_video(frames, "mpeg2video", "mpeg")
    else:
        stream = encode_video(frames)
    dataset = dcmread(write_dicom(path, frames, "jpeg", FrameTime=20))
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.PhotometricInterpretation = "YBR_PARTIAL_420"
    dataset.PixelData = encaps.encapsulate([stream], fragments_per_frame=3, has_bot=False)
    dataset.save_as(path)
    return path


def write_volume(path, pixels, spacing=(1.3, 1.3), flipped_axes=(), is_vector=False):
    """Write an image with SimpleITK. Flipped axes are stored in reverse, as the header states."""
    image = sitk.GetImageFromArray(np.ascontiguousarray(pixels), isVector=is_vector)
    dimension = image.GetDimension()
    image.SetSpacing((*spacing, 1, 1)[:dimension])
    if flipped_axes:
        image = sitk.Flip(image, [axis in flipped_axes for axis in range(dimension)])
    sitk.WriteImage(image, path)
    return path


def _encode_jpeg(rgb):
    buffer = io.BytesIO()
    Image.fromarray(rgb).save(buffer, "jpeg", quality=90, subsampling="4:2:2")
    return buffer.getvalue()
