import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from echo_lightning.cardiac import calipers, contours
from echo_lightning.data.sample_reader import Clip, SampleReader
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.study import Recording, Study
from echo_lightning.data.transforms import Augment
from echo_lightning.errors import UserError
from echo_lightning.media import Header, still
from echo_lightning.phantom import Heart
from echo_lightning.phantom.long_axis import LongAxisScan

LANDMARK_INPUTS = Inputs(("PLAX",), 32, 1, sampling="marked", labels=("landmarks",))
STRONG_AUGMENTATION = Augment(flip=0.5, rotate=40, scale=0.2, shift=0.05, zoom=0.3)
CALIPER_LENGTH_MM = 40


def measure_calipers(study: Study):
    """Return the three caliper lengths of a single-frame study, in mm."""
    (recording,) = study.recordings
    (endpoints,) = recording.calipers.values()
    return calipers.compute_lengths(endpoints, recording.header.spacing)


def compute_phantom_lengths(study_index):
    """Return the ground-truth caliper lengths of a long-axis phantom with seed 0, in mm."""
    rng = np.random.default_rng([0, study_index])
    Heart.random(rng)  # advances the generator as the phantom writers do
    return LongAxisScan(rng).compute_caliper_lengths()


def draw_gaussian_blobs(shape, centers):
    """Return an (H, W) image with a bright blob at each (x, y) center."""
    pixel_coordinates = np.indices(shape)[::-1].transpose(1, 2, 0)
    blobs = sum(np.exp(-np.square(pixel_coordinates - center).sum(2) / 50) for center in centers)
    return (250 * blobs).astype(np.uint8)


def locate_blobs(image, initial_centers):
    """Return the (x, y) intensity centroid of the pixels nearest to each initial center."""
    pixels = np.argwhere(image)[:, ::-1]
    intensities = image[image > 0]
    blob_indices = np.linalg.norm(pixels[:, None] - initial_centers, axis=2).argmin(1)
    masks = [blob_indices == index for index in range(len(initial_centers))]
    return np.array([np.average(pixels[mask], axis=0, weights=intensities[mask]) for mask in masks])


@given(
    shape=st.sampled_from([(600, 800), (500, 330), (150, 190)]),
    spacing=st.sampled_from([(0.4, 0.4), (0.6, 0.45)]),
    degrees=st.sampled_from([0, 90]) | st.integers(0, 359),
    crop=st.sampled_from([None, 300, 608]),
    size=st.sampled_from([160, 224, 301]),
    seed=st.none() | st.integers(0, 1000),
)
def test_preprocessing_preserves_caliper_length(
    tmp_path_factory, shape, spacing, degrees, crop, size, seed
):
    """The endpoints are also detected in the output image, which a round trip would not test."""
    angle = np.radians(degrees)
    offset = CALIPER_LENGTH_MM / 2 * np.array([np.cos(angle), np.sin(angle)]) / spacing
    midpoint = np.array(shape[::-1]) * (0.5, 0.45)
    endpoints = midpoint + np.array([-offset, offset])
    path = tmp_path_factory.mktemp("still") / "a.png"
    path.write_bytes(still.encode_png(draw_gaussian_blobs(shape, endpoints)))
    recording = Recording(
        "PLAX",
        (path,),
        calipers={0: calipers.from_landmarks(endpoints[[0, 0, 1, 1]])},
        header=Header(1, *shape),
    )
    study = Study("a", "a", "train", (recording,))
    inputs = Inputs(("PLAX",), size, 1, sampling="marked", crop_size=crop)
    reader = SampleReader([study], inputs, "pyav", 0, use_shared_memory=False)
    seeds = [] if seed is None else [seed]
    sample = reader.read_sample(study, [Clip(recording, 0)], STRONG_AUGMENTATION, seeds)

    label_points = sample["landmarks"][0, 1:3]
    detected_points = locate_blobs(sample["frames"][0, 0], label_points)
    # A blob near the border is cropped, which shifts its centroid.
    assume(((label_points > 0.1 * size) & (label_points < 0.9 * size)).all())
    assert detected_points == pytest.approx(label_points, abs=0.45)
    for points, tolerance in ((label_points, 1e-3), (detected_points, 0.6)):
        start, end = contours.apply_inverse_affine(points, sample["placement"][0])
        length_mm = np.linalg.norm((end - start) * spacing)
        assert length_mm == pytest.approx(CALIPER_LENGTH_MM, abs=tolerance)


@pytest.mark.parametrize("dataset", ["unity", "echonet-lvh"])
def test_caliper_lengths_match_phantom_ground_truth(prepare_datamodule, phantoms, dataset):
    studies = prepare_datamodule(dataset, phantoms[dataset], LANDMARK_INPUTS).studies["train"]
    assert measure_calipers(studies[0]) == pytest.approx(compute_phantom_lengths(0), abs=0.02)
    (endpoints,) = studies[0].recordings[0].calipers.values()
    y_coordinates = calipers.to_landmarks(endpoints)[:, 1]
    assert (np.diff(y_coordinates) > 0).all()
    # The second phantom lacks one landmark, which invalidates only one caliper.
    assert np.isnan(measure_calipers(studies[1])).sum() == 1


def test_unity_handles_missing_spacing_irregular_names_and_invalid_points(
    prepare_datamodule, copy_phantoms
):
    directory = copy_phantoms("unity")
    (directory / "01_database_physical.csv").unlink()
    (directory / "labels-ival.json").rename(directory / "labels-test.json")
    label_path = directory / "labels-train.json"
    entries = json.loads(label_path.read_text())
    image_names = list(entries)
    entries[image_names[2]]["labels"]["lv-ivs-top"] |= {"y": "-3"}
    entries[image_names[3]]["labels"]["lv-pw-bottom"] |= {"x": "5000"}
    entries[image_names[4]]["labels"]["lv-ivs-top"] = {"type": "off", "x": "", "y": ""}
    entries[image_names[5]]["labels"] = {"lv-apex-endo": {"type": "point", "x": "1", "y": "1"}}
    entries[image_names[6].replace(".png", "_(1).png")] = entries.pop(image_names[6])
    image_path = next(directory.rglob(image_names[7]))
    image_path.rename(image_path.with_name(image_names[7].removeprefix("01-")))
    label_path.write_text(json.dumps(entries))

    datamodule = prepare_datamodule("unity", directory, LANDMARK_INPUTS)
    assert [note.partition(" (")[0] for note in datamodule.notes] == [
        "Images without a complete caliper, skipped: 1",
        "Images with no spacing in 01_database_physical.csv, measured in pixels: 11",
        "Landmarks outside their image, masked: 2",
    ]
    samples = [datamodule.create_evaluation_dataset("train")[index] for index in (2, 3, 4)]
    masked_indices = [
        np.flatnonzero(np.isnan(sample["landmarks"][0, :, 0])).tolist() for sample in samples
    ]
    assert masked_indices == [[0], [3], [0]]
    assert [sample["absent"].sum() for sample in samples] == [0, 0, 1]
    assert (
        len(prepare_datamodule("unity", directory, LANDMARK_INPUTS, complete=True).studies["train"])
        == 5
    )

    (directory / "labels-tune.json").write_text("[1, 2")
    with pytest.raises(UserError, match=r"labels-tune\.json is damaged"):
        prepare_datamodule("unity", directory, LANDMARK_INPUTS)


def test_lvh_skips_missing_videos_and_invalid_rows_but_rejects_resized_videos(
    prepare_datamodule, copy_phantoms
):
    directory = copy_phantoms("echonet-lvh")
    table_path = directory / "MeasurementsList.csv"
    table = pd.read_csv(table_path, index_col=0)
    duplicate_row = table[:1].assign(Y1=1.0)
    out_of_range_row = table[:1].assign(Frame=4)
    zero_length_row = table[:1].assign(Frame=0, X1=5, X2=5, Y1=5, Y2=5)
    pd.concat([table, duplicate_row, out_of_range_row, zero_length_row]).to_csv(table_path)
    min((directory / "Batch3").iterdir()).unlink()

    datamodule = prepare_datamodule("echonet-lvh", directory, LANDMARK_INPUTS)
    # The counts of unusable calipers, duplicate calipers and missing videos.
    assert [note.split(": ")[1][0] for note in datamodule.notes] == ["2", "1", "1"]
    studies = datamodule.studies["train"]
    assert measure_calipers(studies[0]) == pytest.approx(compute_phantom_lengths(0), abs=0.02)
    ed_study, es_study = studies[1:3]
    assert ed_study.patient == es_study.patient
    assert (ed_study.recordings[0].ed, es_study.recordings[0].es) == (1, 3)

    table.assign(Width=1024).to_csv(table_path)
    with pytest.raises(UserError, match="its labels are for 1024×"):
        prepare_datamodule("echonet-lvh", directory, LANDMARK_INPUTS)


def test_landmarks_from_masks_train_on_both_phases_and_evaluate_on_ed(prepare_datamodule, phantoms):
    inputs = Inputs(("A4C",), 32, 1, sampling="marked", labels=("landmarks",))
    datamodule = prepare_datamodule("camus", phantoms["camus"], inputs)
    assert "not the clinical measurement" in datamodule.notes[-1]
    # Frame 0 is ED, so a positive frame index is ES.
    assert {bool(batch["index"].max() > 0) for batch in datamodule.train_dataloader()} == {True}
    for batch in datamodule.test_dataloader():
        assert batch["index"].eq(0).all()
        assert batch["landmarks"].isfinite().all()
    with pytest.raises(UserError, match="has no landmarks labels"):
        prepare_datamodule("echonet-dynamic", phantoms["echonet-dynamic"], inputs)
