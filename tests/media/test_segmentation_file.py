"""The exchange of masks with 3D Slicer and ITK-SNAP."""

from dataclasses import replace
from itertools import product

import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
import slicerio
from hypothesis import given, settings
from hypothesis import strategies as st

from echo_lightning import media
from echo_lightning.errors import UserError
from echo_lightning.media.labels import read_masks
from echo_lightning.media.orientation import Orientation
from echo_lightning.media.segmentation_file import (
    read_segmentation,
    write_image_volume,
    write_segmentation,
)

HEADER = media.Header(5, 20, 30, fps=48.4, spacing=(0.4, 0.3))
FRAMES = np.random.default_rng(0).integers(0, 256, (5, 20, 30), np.uint8)
LABELS = np.zeros_like(FRAMES)
LABELS[1:4:2, 3:12, 6:19] = 2
LABELS[1:4:2, 5:12, 8:16] = 1
LABELS[3, 12:17, 9:14] = 3
ORIENTATIONS = [Orientation(*flags) for flags in product([False, True], repeat=3)]
CALIBRATIONS = [{}, {"spacing": (1.0, 1.0)}, {"spacing": None}]
CALIBRATIONS.append({"spacing": None, "pixel_aspect": 4 / 3, "fps": None})


@pytest.fixture
def path(tmp_path):
    write_segmentation(tmp_path / "a.seg.nrrd", LABELS, HEADER, [1, 2, 3])
    return tmp_path / "a.seg.nrrd"


def edit_fields(path, **changes):
    voxels, fields = nrrd.read(str(path))
    nrrd.write(str(path), voxels, fields | changes)


def resave(path, segments, is_cropped=False, is_ras=False, has_reference=True, encoding="gzip"):
    """Replace a file's segments with `(name, layer, value, stored mask)`, in Slicer's layout."""
    voxels, fields = nrrd.read(str(path))
    fields = {key: value for key, value in fields.items() if not key[7:8].isdigit()}
    layers = np.zeros((1 + max(segment[1] for segment in segments), *voxels.shape), np.uint8)
    for index, (name, layer, value, mask) in enumerate(segments):
        layers[layer][mask.T] = value
        items = {"ID": f"2.25.{index}", "Name": name, "Layer": layer, "LabelValue": value}
        fields |= {f"Segment{index}_{key}": str(item) for key, item in items.items()}
    if is_cropped:
        indices = np.argwhere(layers.any(0))
        offset = indices.min(0)
        layers = layers[:, *map(slice, offset, indices.max(0) + 1)]
        fields["space origin"] = fields["space origin"] + offset @ fields["space directions"]
        fields["Segmentation_ReferenceImageExtentOffset"] = " ".join(map(str, offset))
    if is_ras:
        fields["space"] = "right-anterior-superior"
        for key in ("space origin", "space directions"):
            fields[key] = fields[key] * (-1, -1, 1)
    if not has_reference:
        del fields["Segmentation_ConversionParameters"]
    if len(layers) > 1:
        fields["kinds"] = ["list", *fields["kinds"]]
        fields["space directions"] = np.vstack([np.full(3, np.nan), fields["space directions"]])
    nrrd.write(str(path), layers if len(layers) > 1 else layers[0], fields | {"encoding": encoding})


def test_slicerio_reads_named_segments(path):
    segmentation = slicerio.read_segmentation(str(path))
    assert np.array_equal(segmentation["voxels"].T, LABELS)
    assert np.allclose(segmentation["ijkToLPS"], np.diag([0.4, 0.3, 1, 1]))
    segments = segmentation["segments"]
    assert [
        (item["labelValue"], item["name"], item["terminology"]["type"][1]) for item in segments
    ] == [
        (1, "LV cavity", "87878005"),
        (2, "LV myocardium", "49848007"),
        (3, "Left atrium", "82471001"),
    ]
    assert np.allclose(segments[0]["color"], np.array([255, 210, 63]) / 255)
    assert segments[0]["extent"] == [0, 29, 0, 19, 0, 4]

    relabeled = slicerio.extract_segments(segmentation, [("Left atrium", 1), ("LV cavity", 7)])
    slicerio.write_segmentation(str(path), relabeled)
    assert np.array_equal(read_segmentation(path, HEADER), LABELS * (LABELS != 2))


@pytest.mark.parametrize("calibration", CALIBRATIONS)
@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_image_and_masks_overlay_apex_up(tmp_path, calibration, orientation):
    header = replace(HEADER, orientation=orientation, **calibration)
    image_path = tmp_path / "a.nrrd"
    mask_path = tmp_path / "a.seg.nrrd"
    write_image_volume(image_path, FRAMES, header)
    write_segmentation(mask_path, LABELS, header, [1, 2, 3])
    assert media.read_header(image_path) == header
    assert np.array_equal(media.read_frames(image_path, range(5)), FRAMES)
    assert np.array_equal(read_segmentation(mask_path, header), LABELS)
    assert np.array_equal(read_masks(mask_path, image_path), LABELS)
    for file_path, expected in ((image_path, FRAMES), (mask_path, LABELS)):
        # A viewer's axial slice shows L to the right and P at the bottom.
        displayed = sitk.DICOMOrient(sitk.ReadImage(file_path), "LPS")
        assert np.array_equal(sitk.GetArrayFromImage(displayed), expected)
        assert displayed.GetSpacing() == pytest.approx((*header.pixel_size, 1))
        assert displayed.GetOrigin() == pytest.approx((0, 0, 0), abs=1e-9)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 2**16),
    calibration=st.sampled_from(CALIBRATIONS),
    orientation=st.sampled_from(ORIENTATIONS),
    order=st.permutations([1, 2, 3]),
    values=st.lists(st.integers(1, 255), min_size=3, max_size=3, unique=True),
    layer_count=st.integers(1, 3),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    encoding=st.sampled_from(["raw", "gzip"]),
)
def test_resaved_file_has_the_same_labels(
    tmp_path_factory, seed, calibration, orientation, order, values, layer_count, flags, encoding
):
    rng = np.random.default_rng(seed)
    header = replace(HEADER, orientation=orientation, **calibration)
    start = rng.integers((0, 1, 1), (5, 18, 28))
    box = tuple(map(slice, start, rng.integers(start + 1, (6, 20, 30))))
    labels = np.zeros_like(LABELS)
    labels[box] = rng.integers(0, 4, labels[box].shape)
    labels[*start] = 1
    path = tmp_path_factory.mktemp("resaved") / "a.seg.nrrd"
    write_segmentation(path, labels, header, [1, 2, 3])
    stored = np.array([orientation.restore_image(frame) for frame in labels])
    names = {1: "lv CAVITY", 2: "Myocardium", 3: "LA"}
    segments = [
        (names[label], index % layer_count, values[index], stored == label)
        for index, label in enumerate(order)
    ]
    resave(path, segments, *flags, encoding)
    assert np.array_equal(read_segmentation(path, header), labels)

    write_image_volume(path.with_name("a.nrrd"), FRAMES, header)
    assert np.array_equal(read_masks(path, path.with_name("a.nrrd")), labels)


@pytest.mark.parametrize("cavity_layer", [0, 1])
def test_cavity_takes_precedence_in_overlap(path, cavity_layer):
    epicardium = ("LV epicardium", 1 - cavity_layer, 1, np.isin(LABELS, (1, 2)))
    resave(path, [epicardium, ("LV_endo", cavity_layer, 1, LABELS == 1)], is_cropped=True)
    assert np.array_equal(read_segmentation(path, HEADER), LABELS * (LABELS < 3))


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("LV", 1),
        ("Left ventricle of heart", 1),
        ("Left Ventricular Cavity", 1),
        ("blood pool", 1),
        ("MYO", 2),
        ("lv-wall", 2),
        ("left_atrium", 3),
        ("Segment_2", 2),
    ],
)
def test_segment_name_determines_label(path, name, label):
    resave(path, [(name, 0, 2, LABELS == 1)])
    assert np.array_equal(read_segmentation(path, HEADER), label * (LABELS == 1))


@pytest.mark.parametrize("name", ["RV cavity", "Right atrium", "Segment_3"])
def test_unknown_segment_is_rejected_unless_empty(path, name):
    resave(path, [("LV", 0, 1, LABELS == 1), (name, 0, 3, LABELS == 9)])
    assert np.array_equal(read_segmentation(path, HEADER), LABELS == 1)
    resave(path, [("LV", 0, 1, LABELS == 1), (name, 0, 3, LABELS == 3)])
    with pytest.raises(UserError, match=f"segment '{name}' is not a known structure"):
        read_segmentation(path, HEADER)


def test_single_voxel_file_is_an_empty_segmentation(path):
    _, fields = nrrd.read(str(path))
    nrrd.write(str(path), np.zeros((1, 1, 1), np.uint8), fields | {"space directions": np.eye(3)})
    assert np.array_equal(read_segmentation(path, HEADER), 0 * LABELS)


@pytest.mark.parametrize("axis_codes", ["LPS", "RAS", "LAI", "PLS"])
@pytest.mark.parametrize("name", ["b.nii.gz", "b.mha", "b.nrrd"])
def test_label_volume_is_read_by_value(path, name, axis_codes):
    image = sitk.DICOMOrient(sitk.Cast(sitk.ReadImage(path), sitk.sitkUInt16), axis_codes)
    sitk.WriteImage(image, path.with_name(name))
    assert np.array_equal(read_segmentation(path.with_name(name), HEADER), LABELS)
    sitk.WriteImage(image * 2, path.with_name(name))
    with pytest.raises(UserError, match="label value 4 is not a known structure"):
        read_segmentation(path.with_name(name), HEADER)


def test_value_without_segment_is_read_beside_unchanged_segments(path):
    write_segmentation(path, LABELS, HEADER, [1])  # ITK-SNAP edits voxels, but no Slicer field
    assert np.array_equal(read_segmentation(path, HEADER), LABELS)
    edit_fields(path, Segment0_Name="Myocardium")
    with pytest.raises(UserError, match="label value 2 is not a known structure"):
        read_segmentation(path, HEADER)


def test_volume_without_geometry_is_read_as_stored(tmp_path):
    sitk.WriteImage(sitk.GetImageFromArray(LABELS[:, ::-1]), tmp_path / "a.nii.gz")
    header = replace(HEADER, orientation=Orientation(flip_y=True))
    assert np.array_equal(read_segmentation(tmp_path / "a.nii.gz", header), LABELS)


@pytest.mark.parametrize("is_cropped", [False, True])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"frame_count": 6}, r"size is 30×20×5 .* is 30×20×6"),
        ({"width": 40}, r"size is 30×20×5 .* is 40×20×5"),
        ({"spacing": (0.4, 0.4)}, r"spacing is 0.4×0.3×1, .* is 0.4×0.4×1"),
    ],
)
def test_file_of_another_recording_is_rejected(path, changes, message, is_cropped):
    resave(path, [("LV", 0, 1, LABELS == 1)], is_cropped)
    with pytest.raises(UserError, match=message):
        read_segmentation(path, replace(HEADER, **changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"space origin": [8.0, 0, 0]}, "a segment lies outside the image"),
        ({"space origin": [800.0, 0, 0]}, "a segment lies outside the image"),
        ({"space origin": [0.2, 0, 0]}, "origin or direction differs"),
        ({"Segment0_Layer": "first"}, "header is damaged"),
        ({"Segmentation_ConversionParameters": "Reference image geometry|1;|&"}, "is damaged"),
    ],
)
def test_invalid_field_is_rejected(path, changes, message):
    edit_fields(path, **changes)
    with pytest.raises(UserError, match=message):
        read_segmentation(path, HEADER)


def test_oversized_declaration_is_rejected(path):
    path.write_bytes(path.read_bytes().replace(b"sizes: 30 20 5", b"sizes: 4000 4000 100"))
    with pytest.raises(UserError, match="too large for an image of 30×20×5"):
        read_segmentation(path, HEADER)


@pytest.mark.parametrize("name", ["a.seg.nrrd", "b.nii"])
def test_truncated_file_is_rejected(path, name):
    sitk.WriteImage(sitk.ReadImage(path), path.with_name("b.nii"))
    path = path.with_name(name)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(UserError, match="damaged"):
        read_segmentation(path, HEADER)


def test_failed_write_keeps_previous_file(path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Orientation, "restore_image", raise_disk_full)
        with pytest.raises(UserError, match="No space left"):
            write_segmentation(path, 0 * LABELS, HEADER, [1])
    assert list(path.parent.iterdir()) == [path]
    assert np.array_equal(read_segmentation(path, HEADER), LABELS)
