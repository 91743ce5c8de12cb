"""Reading mask files in the encodings and geometries that annotation tools write."""

from dataclasses import replace

import cv2
import nrrd
import numpy as np
import pandas as pd
import pytest
import scanner
import SimpleITK as sitk
from PIL import Image

from echo_lightning import media, workflows
from echo_lightning.cardiac.masks import compute_dice
from echo_lightning.data import masks, validation
from echo_lightning.data.datasets.manifest import Manifest
from echo_lightning.data.findings import Findings
from echo_lightning.data.image_statistics import ImageStatistics
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.selection import DataRequirements, Mode
from echo_lightning.errors import UserError
from echo_lightning.evaluation.segmentation import encode_mask_file
from echo_lightning.media.segmentation_file import write_image_volume, write_segmentation
from echo_lightning.phantom import Heart, Scan

RNG = np.random.default_rng(0)
SCAN = Scan(Heart.random(RNG), "A4C", RNG, (96, 128))
FRAME_INDICES = [SCAN.ed, SCAN.ed + 4, SCAN.es, SCAN.es + 4]
FRAMES = SCAN.render_frames(FRAME_INDICES)
LABELS = np.array([SCAN.labels(index) for index in FRAME_INDICES])
CAVITY_MASK = LABELS[0] == 1
SPARSE_LABELS = LABELS * np.array([0, 1, 1, 0], np.uint8)[:, None, None]
SEGMENTATION_INPUTS = Inputs(("A4C",), 32, 2, sampling="traced", labels=("cavity",))


@pytest.fixture
def load_study(tmp_path):
    """A function that validates a one-row manifest of the given cells, and returns its study."""
    Image.fromarray(FRAMES[0]).save(tmp_path / "still.png")
    scanner.write_volume(tmp_path / "cine.nii.gz", FRAMES)

    def load_manifest_row(**cells):
        pd.DataFrame([cells]).to_csv(tmp_path / "manifest.csv", index=False)
        findings = Findings()
        studies = Manifest(root=str(tmp_path)).load_studies(findings)
        studies = validation.inspect_files(studies, findings)
        findings.raise_problems("manifest")
        return studies[0]

    return load_manifest_row


def test_phase_mask_selects_its_frame_from_label_volume(load_study, tmp_path):
    path = scanner.write_volume(tmp_path / "labels.nii.gz", LABELS)
    (recording,) = load_study(path="cine.nii.gz", ed=0, es=2, ed_mask=path, es_mask=path).recordings
    assert np.array_equal([recording.read_mask(0), recording.read_mask(2)], LABELS[[0, 2]])

    short_path = scanner.write_volume(tmp_path / "short.nii.gz", LABELS[:3])
    with pytest.raises(UserError, match="es_mask has 3 frames; it must have 1, or the 4 of path"):
        load_study(path="cine.nii.gz", es=2, es_mask=short_path)


def test_blank_frames_of_label_volume_are_unlabeled(load_study, tmp_path):
    sparse_labels = LABELS * np.array([1, 0, 1, 0], np.uint8)[:, None, None]
    path = scanner.write_volume(tmp_path / "labels.nii.gz", sparse_labels)
    assert list(load_study(path="cine.nii.gz", mask=path).recordings[0].masks) == [0, 2]
    with pytest.raises(UserError, match="frames of mask are blank"):
        load_study(path="cine.nii.gz", mask=scanner.write_volume(path, 0 * LABELS))


@pytest.mark.parametrize("mask_of", ["", "cavity"])
@pytest.mark.parametrize("encoding", ["16-bit.png", "indexed.png", "16-bit.tif"])
def test_image_mask_preserves_stored_labels(load_study, tmp_path, encoding, mask_of):
    image = Image.fromarray(LABELS[0].astype(np.uint16))
    if encoding == "indexed.png":
        image = Image.fromarray(LABELS[0]).convert("P")
        image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0])
    image.save(tmp_path / encoding)
    mask = load_study(path="still.png", mask=encoding, mask_of=mask_of).recordings[0].read_mask(0)
    assert np.array_equal(mask, CAVITY_MASK if mask_of else LABELS[0])


def test_jpeg_mask_is_thresholded_at_half_maximum(load_study, tmp_path):
    Image.fromarray(CAVITY_MASK * np.uint8(255)).save(tmp_path / "mask.jpg", quality=75)
    mask = (
        load_study(path="still.png", mask="mask.jpg", mask_of="cavity").recordings[0].read_mask(0)
    )
    assert compute_dice(mask == 1, CAVITY_MASK) > 0.995


@pytest.mark.parametrize("image_axes", [(), (1,)])
@pytest.mark.parametrize("mask_axes", [(), (0,), (1,), (0, 1), (2,)])
def test_mask_is_aligned_by_headers(load_study, tmp_path, image_axes, mask_axes):
    image_path = scanner.write_volume(tmp_path / "image.nii.gz", FRAMES, flipped_axes=image_axes)
    mask_path = scanner.write_volume(tmp_path / "mask.nrrd", LABELS, flipped_axes=mask_axes)
    (recording,) = load_study(path=image_path, mask=mask_path).recordings
    assert np.array_equal(recording.read_frames(range(4)), FRAMES)
    assert np.array_equal(list(map(recording.read_mask, range(4))), LABELS)


def test_labels_without_geometry_refer_to_stored_pixels(load_study, tmp_path):
    image_path = scanner.write_volume(tmp_path / "image.nii.gz", FRAMES[:1], flipped_axes=(1,))
    Image.fromarray(LABELS[0, ::-1]).save(tmp_path / "mask.png")
    points = {"ivs_top_x": 10, "ivs_top_y": 90, "ivs_bottom_x": 20, "ivs_bottom_y": 80}
    study = load_study(path=image_path, mask="mask.png", **points)
    (recording,) = study.recordings
    assert np.array_equal(recording.read_mask(0), LABELS[0])
    assert recording.calipers[0][0].tolist() == [[10, 5], [20, 15]]

    assert recording.get_file_points(recording.calipers[0][0]).tolist() == [[10, 90], [20, 80]]
    (png_bytes,) = encode_mask_file(study, recording, 0, CAVITY_MASK).values()
    exported_mask = cv2.imdecode(np.frombuffer(png_bytes, np.uint8), cv2.IMREAD_GRAYSCALE)
    assert np.array_equal(exported_mask > 0, CAVITY_MASK[::-1])


def test_mask_of_other_size_is_resampled_if_geometry_is_known(load_study, tmp_path):
    volume = sitk.ReadImage(scanner.write_volume(tmp_path / "full.nrrd", LABELS))
    sitk.WriteImage(volume[20:110, 5:, :], tmp_path / "cropped.nrrd")
    upsampled_volume = sitk.Expand(volume, [2, 3, 1], sitk.sitkNearestNeighbor)
    sitk.WriteImage(upsampled_volume, tmp_path / "fine.nrrd")
    Image.fromarray(LABELS[0].repeat(2, 0).repeat(2, 1)).save(tmp_path / "double.png")
    for image_name, mask_name in [
        ("cine.nii.gz", "cropped.nrrd"),
        ("cine.nii.gz", "fine.nrrd"),
        ("still.png", "double.png"),
    ]:
        (recording,) = load_study(path=image_name, mask=mask_name, mask_of="cavity").recordings
        assert np.array_equal(recording.read_mask(0), CAVITY_MASK), mask_name


def test_check_rejects_mask_of_unknown_geometry(load_study, tmp_path):
    Image.fromarray(CAVITY_MASK).resize((224, 224)).save(tmp_path / "square.png")
    (tmp_path / "manifest.csv").write_text("path,mask,mask_of\nstill.png,square.png,cavity")
    with pytest.raises(UserError, match=r"size \(224×224\) is not its image's \(128×96\)"):
        workflows.check("manifest", tmp_path)


def write_edited_segmentation(path, label_maps, header):
    """Export masks, and save them as Slicer does: cropped, with one binary layer per segment."""
    write_segmentation(path, label_maps, header, [3, 1, 2])
    voxels, fields = nrrd.read(str(path))
    indices = np.argwhere(voxels)
    offset = indices.min(0)
    voxels = voxels[*map(slice, offset, indices.max(0) + 1)]
    for index in range(3):
        fields |= {f"Segment{index}_Layer": str(index), f"Segment{index}_LabelValue": "1"}
    fields |= {
        "kinds": ["list", *fields["kinds"]],
        "space origin": fields["space origin"] + offset @ fields["space directions"],
        "space directions": np.vstack([np.full(3, np.nan), fields["space directions"]]),
        "Segmentation_ReferenceImageExtentOffset": " ".join(map(str, offset)),
    }
    layers = [voxels == 3, voxels == 1, np.isin(voxels, (1, 2))]
    nrrd.write(str(path), np.array(layers, np.uint8), fields)
    return path


@pytest.mark.parametrize("labels", [LABELS, SPARSE_LABELS], ids=["full", "sparse"])
@pytest.mark.parametrize("name", ["cine.nrrd", "cine.dcm", "cine.avi", "flipped.nii.gz"])
def test_edited_segmentation_labels_its_source(load_study, tmp_path, name, labels):
    write_image_volume(tmp_path / "cine.nrrd", FRAMES, media.Header(4, 96, 128, 50, (0.4, 0.3)))
    scanner.write_dicom(tmp_path / "cine.dcm", FRAMES)
    scanner.write_container(tmp_path / "cine.avi", FRAMES)
    flipped_image = sitk.Flip(sitk.ReadImage(tmp_path / "cine.nii.gz"), [False, True, False])
    flipped_image.SetOrigin((40, -7, 3))
    sitk.WriteImage(flipped_image, tmp_path / "flipped.nii.gz")
    header = media.read_header(tmp_path / name)
    path = write_edited_segmentation(tmp_path / "cine.seg.nrrd", labels, header)

    (recording,) = load_study(path=name, mask=path).recordings
    indices = np.flatnonzero(labels.any((1, 2))).tolist()
    assert list(recording.masks) == indices
    assert np.array_equal(list(map(recording.read_mask, indices)), labels[indices])
    (recording,) = load_study(path=name, es=2, es_mask=path, mask_of="wall").recordings
    assert np.array_equal(recording.read_mask(2), 2 * (labels[2] == 2))


def test_segmentation_indices_precede_dicom_trim(load_study, tmp_path):
    scanner.write_dicom(tmp_path / "cine.dcm", FRAMES, StartTrim=2, StopTrim=4)
    header = media.read_header(tmp_path / "cine.dcm")
    path = write_edited_segmentation(tmp_path / "cine.seg.nrrd", SPARSE_LABELS, header)
    (recording,) = load_study(path="cine.dcm", mask=path, ed=1, es=2).recordings
    assert (recording.first_frame, recording.ed, recording.es) == (1, 0, 1)
    assert np.array_equal([recording.read_mask(0), recording.read_mask(1)], LABELS[1:3])


def test_segmentation_without_structure_names_keeps_its_values(load_study, tmp_path):
    path = tmp_path / "cine.seg.nrrd"
    write_segmentation(path, LABELS, media.read_header(tmp_path / "cine.nii.gz"), [1, 2, 3])
    voxels, fields = nrrd.read(str(path))
    nrrd.write(str(path), voxels, fields | {"Segment0_Name": "Kammer"})
    with pytest.raises(UserError, match=r"line 2.*segment 'Kammer' is not a known structure"):
        load_study(path="cine.nii.gz", mask=path)
    names = {"Segment0_Name": "Kammer", "Segment1_Name": "Wand", "Segment2_Name": "Vorhof"}
    nrrd.write(str(path), voxels, fields | names)
    (recording,) = load_study(path="cine.nii.gz", mask=path).recordings
    assert np.array_equal(recording.read_mask(0), LABELS[0])


def test_frame_without_cavity_is_not_a_binary_mask(load_study, tmp_path):
    labels = LABELS.copy()
    labels[3] *= labels[3] == 3
    path = scanner.write_volume(tmp_path / "labels.nii.gz", labels)
    with pytest.raises(UserError, match="frame 3: a mask must hold a cavity"):
        load_study(path="cine.nii.gz", mask=path)
    (recording,) = load_study(path="cine.nii.gz", mask=path, mask_of="cavity").recordings
    assert not recording.read_mask(3).any()


def test_mask_file_is_decoded_once(load_study, tmp_path, monkeypatch):
    header = media.read_header(tmp_path / "cine.nii.gz")
    path = write_edited_segmentation(tmp_path / "cine.seg.nrrd", LABELS, header)
    decoded_paths = []
    execute = sitk.ImageFileReader.Execute

    def record_path(reader):
        decoded_paths.append(reader.GetFileName())
        return execute(reader)

    monkeypatch.setattr(sitk.ImageFileReader, "Execute", record_path)
    (recording,) = load_study(path="cine.nii.gz", mask=path).recordings
    assert np.array_equal(list(map(recording.read_mask, range(4))), LABELS)
    assert decoded_paths.count(str(path)) == 1

    write_segmentation(path, SPARSE_LABELS, header, [1, 2, 3])
    assert masks.load_mask_file(path, recording.files[0]).list_annotated_frames() == [1, 2]


def test_inherited_framing_crops_screens_with_their_masks(load_study, tmp_path):
    statistics = ImageStatistics.from_studies([load_study(path="cine.nii.gz")])
    padding = ((0, 0), (50, 34), (90, 42))
    header = media.Header(4, 180, 260)
    write_image_volume(tmp_path / "screen.nrrd", np.pad(FRAMES, padding), header)
    write_edited_segmentation(tmp_path / "screen.seg.nrrd", np.pad(LABELS, padding), header)
    (tmp_path / "manifest.csv").write_text("path,mask,split\nscreen.nrrd,screen.seg.nrrd,train")

    def prepare_recording(reference, mode=Mode.TRAIN):
        data = Manifest(root=str(tmp_path), num_workers=0)
        requirements = DataRequirements(SEGMENTATION_INPUTS, reference_statistics=reference)
        data.prepare_studies(requirements, ["train"], mode)
        return data.studies["train"][0].recordings[0], data.image_statistics

    assert prepare_recording(statistics)[0].header.shape == header.shape
    recording, tuned_statistics = prepare_recording(replace(statistics, is_inherited=True))
    left, top, right, bottom = recording.sector.crop_box
    assert (left, top, right, bottom) == pytest.approx((90, 50, 218, 146), abs=3)
    assert np.array_equal(
        recording.read_mask(2), np.pad(LABELS, padding)[2, top:bottom, left:right]
    )
    assert recording.read_frames([2])[0].shape == recording.read_mask(2).shape
    for mode in (Mode.TRAIN, Mode.EVALUATE):  # resuming and testing the fine-tuned model
        assert prepare_recording(tuned_statistics, mode)[0].sector.crop_box == (
            recording.sector.crop_box
        )


def test_rows_of_view_other_are_left_out(load_study, tmp_path):
    scanner.write_volume(tmp_path / "labels.nii.gz", LABELS)
    (tmp_path / "report.txt").write_text("not an image")
    (tmp_path / "manifest.csv").write_text(
        "path,mask,study,view,view_confidence,split\n"
        "cine.nii.gz,labels.nii.gz,1,A4C,0.99,train\n"
        "still.png,,1,other,0.8,train\n"
        "report.txt,,2,other,,train\n"
    )
    data = Manifest(root=str(tmp_path), num_workers=0)
    data.prepare_studies(SEGMENTATION_INPUTS, ["train"])
    (study,) = data.studies["train"]
    assert [recording.view for recording in study.recordings] == ["A4C"]
    notes = "\n".join(data.notes)
    assert "does not use: 1 OTHER" in notes
    assert "Columns that are not read" in notes
