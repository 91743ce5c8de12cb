"""Resizing, cropping and augmentation that transform frames, masks and points consistently."""

import random
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from echo_lightning.cardiac.contours import Points
from echo_lightning.data.scanner_simulation import simulate_scanner
from echo_lightning.errors import require
from echo_lightning.media import Frames

# EchoGNN's window around the left ventricle: top, bottom, left and right, as fractions of the size.
ZOOM_WINDOW = np.array([0, 90, 20, 92]) / 112
# Upper limits of the fields of `Augment`. All other fields are fractions up to `MAX_FRACTION`.
AUGMENT_LIMITS = {"flip": 1, "zoom": 1, "scanner": 1, "rotate": 180}
MAX_FRACTION = 0.9
WARP_CHANNEL_COUNT = 4  # OpenCV warps four channels in little more than the time of one


def resize_frames(frames: Frames, shape: tuple[int, int]) -> Frames:
    """Resize (T, H, W) frames to `shape`, a (height, width) pair.

    Upsampling is bilinear. Downsampling averages areas, since bilinear would alias the speckle.
    """
    is_downsampling = frames.shape[1] >= shape[0] and frames.shape[2] >= shape[1]
    return _resize_images(frames, shape, cv2.INTER_AREA if is_downsampling else cv2.INTER_LINEAR)


def resize_masks(masks: Frames, shape: tuple[int, int]) -> Frames:
    """Resize (M, H, W) label maps to `shape` with nearest-neighbor interpolation."""
    return _resize_images(masks, shape, cv2.INTER_NEAREST_EXACT)


def resize_points(
    points: Points, source_shape: tuple[int, int], target_shape: tuple[int, int]
) -> Points:
    """Map points of an image to the resized image, as with `align_corners=False` in PyTorch.

    Args:
        points: (..., 2) coordinates as (x, y) in pixels, where pixel centers are integers.
        source_shape: (H, W) before resizing.
        target_shape: (H, W) after resizing.

    Returns:
        (..., 2) coordinates in pixels of the resized image.
    """
    scale = (target_shape[1] / source_shape[1], target_shape[0] / source_shape[0])
    return (points + 0.5) * scale - 0.5


def get_crop_origin(image_shape: tuple[int, ...], crop_shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the top-left (x, y) of a center crop; negative where the crop exceeds the image."""
    return (image_shape[1] - crop_shape[1]) // 2, (image_shape[0] - crop_shape[0]) // 2


def crop_frames(frames: Frames, shape: tuple[int, int]) -> Frames:
    """Center-crop (T, H, W) frames to `shape`, padding with zeros where they are smaller."""
    left, top = get_crop_origin(frames.shape[1:], shape)
    translation = np.array([[1, 0, -left], [0, 1, -top]], float)
    return np.stack([cv2.warpAffine(frame, translation, shape[::-1]) for frame in frames])


def _resize_images(images: Frames, shape: tuple[int, int], interpolation: int) -> Frames:
    """Resize (N, H, W) images with an OpenCV `interpolation` flag. N may be 0."""
    if images.shape[1:] == shape:
        return images
    if not len(images):
        return images.reshape(0, *shape)
    return np.stack(
        [cv2.resize(image, shape[::-1], interpolation=interpolation) for image in images]
    )


class Crop(NamedTuple):
    """A crop that is resized to the original size.

    Attributes:
        window: (top, bottom, left, right), as fractions of the image size.
        interpolation: The OpenCV flag for frames. Masks always use the nearest neighbor.
    """

    window: np.ndarray
    interpolation: int


@dataclass(frozen=True, eq=False)
class ClipTransform:
    """The parameters of one clip's augmentation, in the order of application.

    Calling it applies them with OpenCV. `device_transforms.py` applies them to batches with torch.

    Attributes:
        crops: Resized crops.
        flip: Whether to reverse the columns.
        affine: (2, 3) map from input to output pixels, or None. Uncovered pixels become 0.
        gray_lut: (256,) lookup table of gray levels, or None.
        scanner_rng: The generator for `simulate_scanner`, or None. Its draws depend on the pixels,
            so they are made during the call.
        uses_float32_points: Whether to round points to float32 after `crops`, as earlier versions.
    """

    crops: tuple[Crop, ...] = ()
    flip: bool = False
    affine: NDArray[np.float64] | None = None
    gray_lut: NDArray[np.uint8] | None = None
    scanner_rng: np.random.Generator | None = None
    uses_float32_points: bool = False

    def __call__(
        self, frames: Frames, masks: Frames, points: Points
    ) -> tuple[Frames, Frames, Points]:
        """Transform a clip and its labels, with the shapes that `Augment.__call__` documents."""
        for crop in self.crops:
            frames, masks, points = _crop_and_resize(frames, masks, points, *crop)
        if self.uses_float32_points:
            points = np.asarray(points, np.float32)
        if self.flip:
            frames = _flip_images(frames)
            masks = _flip_images(masks)
            points = np.column_stack([frames.shape[2] - 1 - points[:, 0], points[:, 1]])
        if self.affine is not None:
            frames = _warp_images(frames, self.affine, cv2.INTER_LINEAR)
            masks = _warp_images(masks, self.affine, cv2.INTER_NEAREST)
            points = np.asarray(cv2.transform(points[None], self.affine))[0]
        if self.gray_lut is not None and len(frames):
            frames = np.stack([cv2.LUT(frame, self.gray_lut) for frame in frames])
        if self.scanner_rng:
            frames, masks, points = simulate_scanner(frames, masks, points, self.scanner_rng)
        return frames, masks, points


@dataclass(frozen=True)
class Augment:
    """Random augmentation of training clips, drawn once per view and applied to all its frames.

    Args:
        flip: Probability of a horizontal flip.
        rotate: Maximum rotation in either direction, in degrees.
        scale: Maximum relative change of size, drawn separately for each axis.
        shift: Maximum translation, as a fraction of the image size.
        gamma: Maximum relative change of the gamma exponent.
        gain: Maximum relative change of brightness.
        crop: Maximum fraction of the area that a random resized crop removes.
        zoom: Probability of cropping to EchoGNN's fixed window around the left ventricle.
        scanner: Probability of imitating another scanner's sector, zoom, gray map and overlays.
    """

    flip: float = 0.0
    rotate: float = 0.0
    scale: float = 0.0
    shift: float = 0.0
    gamma: float = 0.0
    gain: float = 0.0
    crop: float = 0.0
    zoom: float = 0.0
    scanner: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            limit = AUGMENT_LIMITS.get(name, MAX_FRACTION)
            require(
                0 <= value <= limit,
                f"--data.augment.{name} must lie between 0 and {limit}, got {value}",
            )

    def __call__(
        self, frames: Frames, masks: Frames, points: Points, seed: int
    ) -> tuple[Frames, Frames, Points]:
        """Apply one random transform to a clip and its labels.

        Args:
            frames: (T, H, W) uint8 frames.
            masks: (M, H, W) uint8 label maps; M may be 0.
            points: (N, 2) coordinates as (x, y) in pixels.
            seed: Determines the transform.

        Returns:
            Frames, masks and points of the same shapes. Points outside the image are kept.
        """
        return self.sample_transform(frames.shape[1:], seed)(frames, masks, points)

    def sample_transform(self, shape: tuple[int, ...], seed: int) -> ClipTransform:
        """Draw the parameters for one clip with frames of `shape`, a (height, width) pair.

        The generators and the order of their draws reproduce albumentations 2.0.8, with which
        earlier versions trained. It seeds each operation alike, so the flip, the horizontal shift,
        gamma and gain are functions of the same uniform sample.
        """
        rng = np.random.default_rng([seed, 1])
        crops = []
        if rng.random() < self.zoom:
            crops.append(Crop(ZOOM_WINDOW, cv2.INTER_NEAREST_EXACT))
        if self.crop:
            relative_size = np.sqrt(1 - self.crop * rng.random())
            top, left = (1 - relative_size) * rng.random(2)
            window = np.array([top, top + relative_size, left, left + relative_size])
            crops.append(Crop(window, cv2.INTER_LINEAR))
        return ClipTransform(
            crops=tuple(crops),
            flip=random.Random(seed).random() < self.flip,
            affine=self._sample_affine(shape, seed),
            gray_lut=self._sample_gray_lut(seed),
            scanner_rng=rng if rng.random() < self.scanner else None,
            uses_float32_points=replace(self, crop=0, zoom=0, scanner=0) != Augment(),
        )

    def _sample_affine(self, shape: tuple[int, ...], seed: int) -> NDArray[np.float64] | None:
        """Draw a scaling and a rotation about the center, followed by a whole-pixel shift."""
        if not (self.rotate or self.scale or self.shift):
            return None
        rng = random.Random(seed)
        size = np.array(shape[::-1])
        shift = [int(rng.uniform(-self.shift, self.shift) * length) for length in size]
        for _ in size:
            rng.random()  # albumentations draws a shear for each axis here
        scales = [rng.uniform(1 - self.scale, 1 + self.scale) for _ in size]
        angle = np.deg2rad(rng.uniform(-self.rotate, self.rotate) % 360)
        rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        linear = rotation * scales
        center = (size - 1) / 2
        return np.column_stack([linear, center + shift - linear @ center])

    def _sample_gray_lut(self, seed: int) -> NDArray[np.uint8] | None:
        """Draw a gamma correction followed by a gain. Each rounds the gray levels down."""
        if not (self.gamma or self.gain):
            return None
        levels = np.arange(256, dtype=np.uint8)
        if self.gamma:
            percent = random.Random(seed).uniform(100 - 100 * self.gamma, 100 + 100 * self.gamma)
            levels = (255 * (levels * (1 / 255)) ** (percent / 100)).astype(np.uint8)
        gain = 1 + random.Random(seed).uniform(-self.gain, self.gain)
        return np.minimum(levels * np.float32(gain), 255).astype(np.uint8)


def _crop_and_resize(
    frames: Frames, masks: Frames, points: Points, window: np.ndarray, interpolation: int
) -> tuple[Frames, Frames, Points]:
    """Crop to `window` and resize to the original size, with `interpolation` for the frames.

    `window` is (top, bottom, left, right), as fractions of the image size.
    """
    shape = frames.shape[1], frames.shape[2]
    top, bottom, left, right = np.rint(np.repeat(shape, 2) * window).astype(int)
    frames = _resize_images(frames[:, top:bottom, left:right], shape, interpolation)
    masks = resize_masks(masks[:, top:bottom, left:right], shape)
    points = resize_points(points - (left, top), (bottom - top, right - left), shape)
    return frames, masks, points


def _flip_images(images: Frames) -> Frames:
    """Reverse the columns of (N, H, W) images, several times faster than NumPy. N may be 0."""
    if not len(images):
        return images
    flipped_rows = cv2.flip(images.reshape(-1, images.shape[2]), 1)
    return np.asarray(flipped_rows, images.dtype).reshape(images.shape)


def _warp_images(images: Frames, affine: NDArray[np.float64], interpolation: int) -> Frames:
    """Apply a (2, 3) map to (N, H, W) images, as the channels of fewer images. N may be 0."""
    if not len(images):
        return images
    starts = [*range(WARP_CHANNEL_COUNT, len(images), WARP_CHANNEL_COUNT)]
    # OpenCV 5 rounds coordinates more coarsely for two channels. Only a clip of two frames is
    # warped that way, which reproduces earlier versions.
    is_frame_pair = len(images) == 2 and interpolation == cv2.INTER_LINEAR
    if len(images) % WARP_CHANNEL_COUNT == 2 and not is_frame_pair:
        starts.append(len(images) - 1)
    warped_images: list[np.ndarray] = []
    for channels in np.split(images, starts):
        image = cv2.merge([*channels])
        warped_images += cv2.split(
            cv2.warpAffine(image, affine, images.shape[:0:-1], flags=interpolation)
        )
    return np.stack(warped_images)
