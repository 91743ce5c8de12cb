"""`analyze` gives the status `ok` to clean apical phantoms, and flags unmeasurable inputs."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import scanner
import torch
from PIL import Image
from pydicom import uid

from echo_lightning import papers, workflows
from echo_lightning.data import layout, synthetic
from echo_lightning.data.study import Recording, Study
from echo_lightning.inference import motion, preprocessing
from echo_lightning.inference.clips import Clip
from echo_lightning.inference.pipeline import SYNTHETIC_MODEL_WARNING
from echo_lightning.media import Header, still
from echo_lightning.media.header import COLOR_DOPPLER_MESSAGE
from echo_lightning.phantom import Heart, Scan
from echo_lightning.phantom.infarct import InfarctScan, steady_heart
from echo_lightning.phantom.long_axis import LongAxisScan
from echo_lightning.phantom.surface import LungScan
from echo_lightning.training import quality, segmentation

pytestmark = pytest.mark.usefixtures("skip_figure_rasterization")

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format1"
HEART = replace(Heart.random(np.random.default_rng(4)), ef=62.0)
RECOGNIZED_VIEWS = {
    **dict.fromkeys(("control", "mirrored", "apex_down"), "A4C"),
    **dict.fromkeys(("short_axis", "long_axis", "lung"), "other"),
}


def simulate_cine(heart=HEART, view="A4C", seed=5):
    return Scan(heart, view, np.random.default_rng(seed)).render_frames(range(90))


CINE = simulate_cine()
LOW_EF_CINE = simulate_cine(replace(HEART, ef=28.0))


def load_model(paper, **overrides):
    path = FORMAT_1 / paper / "best.ckpt"
    return papers.get_model_class(paper).load_from_checkpoint(path, weights_only=True, **overrides)


def analyze_paths(model, *paths, out, view=None):
    workflows.analyze_with(model, *paths, out=out, view=view, explain=False)
    return pd.read_csv(out / "results.csv", index_col="file").fillna({"reason": ""})


def tint_frames(frames):
    return (frames[..., None] * np.array([1, 0.8, 0.45])).astype(np.uint8)


def add_doppler(frames, box):
    """Return RGB frames in which `box` alternates between blue and red every ten frames."""
    rgb = np.repeat(frames[..., None], 3, axis=3)
    for index, frame in enumerate(rgb):
        frame[box] = frame[box] // 2 + np.array((0, 0, 120) if index % 20 < 10 else (120, 0, 0))
    return rgb


@pytest.fixture
def input_directory(tmp_path):
    """An empty directory whose files count as phantoms."""
    (tmp_path / synthetic.MARKER_FILE_NAME).touch()
    (tmp_path / "export").mkdir()
    return tmp_path / "export"


@pytest.fixture(scope="module")
def calibrated_model(tmp_path_factory):
    """The stored GraphECV model, with its quality limits and intervals calibrated."""
    stored_run = FORMAT_1 / "graphecv"
    flags = ["--init-from", stored_run / "best.ckpt", "--trainer.max_epochs=0"]
    flags += ["--out", tmp_path_factory.mktemp("runs")]
    run_directory = workflows.fit("--config", stored_run / "config.yaml", *flags)
    return papers.get_model_class("graphecv").load_from_checkpoint(
        run_directory / "checkpoints/best.ckpt"
    )


@pytest.fixture(scope="module")
def results(calibrated_model, tmp_path_factory):
    """The rows of `results.csv` for clean and corrupted cines, indexed by file name."""
    root = tmp_path_factory.mktemp("cases")
    (root / synthetic.MARKER_FILE_NAME).touch()
    directory = root / "export"
    directory.mkdir()
    rng = np.random.default_rng(0)

    with_cursor = CINE[:1].repeat(60, 0)
    for index, frame in enumerate(with_cursor):
        cv2.drawMarker(frame, (30 + index, 60), 255, markerSize=7)
    noise = rng.normal(0, 12, with_cursor.shape)
    long_axis_frames = [
        LongAxisScan(np.random.default_rng(1)).render_frame(contraction)
        for contraction in np.sin(np.arange(40) / 5) ** 2
    ]
    cines = {
        "control": CINE,
        "weak": LOW_EF_CINE,
        "mirrored": CINE[:, :, ::-1],
        "apex_down": CINE[:, ::-1],
        "short_axis": simulate_cine(view="PSAX"),
        "long_axis": np.array(long_axis_frames),
        "lung": LungScan(0, rng).render_frames(),
        "cursor": with_cursor,
        "noise": ((CINE[0] + noise) * (CINE[0] > 0)).clip(0, 255).astype(np.uint8),
        "shuffled": rng.permutation(CINE),
        "zoomed": CINE[:, 28:, 14:-14],
    }
    for name, frames in cines.items():
        scanner.write_dicom(directory / name, np.ascontiguousarray(frames), FrameTime=20)
    videos = {
        "control.mp4": CINE,
        "tinted.mp4": tint_frames(CINE),
        "color_doppler.mp4": add_doppler(CINE, np.s_[70:84, 48:62]),
        "tissue_doppler.mp4": add_doppler(CINE, np.s_[40:100, 25:87]),
        "dual.mp4": np.concatenate([CINE, LOW_EF_CINE], axis=2),
        "stacked.mp4": np.concatenate([CINE, LOW_EF_CINE], axis=1),
    }
    for name, frames in videos.items():
        (directory / name).write_bytes(scanner.encode_video(frames))
    spliced = np.concatenate([LOW_EF_CINE, CINE])
    scanner.write_dicom(directory / "start_trim", spliced, StartTrim=91)
    scanner.write_dicom(directory / "stop_trim", spliced, StopTrim=90)
    scanner.write_mpeg_dicom(directory / "h264", CINE, uid.MPEG4HP41)
    scanner.write_volume(directory / "reversed.nrrd", CINE, flipped_axes=(1,))
    scanner.write_volume(directory / "wrong_spacing.nii", CINE, spacing=(0.13, 0.13))
    first_page, *other_pages = map(Image.fromarray, CINE)
    first_page.save(directory / "stack.tif", save_all=True, append_images=other_pages)
    # With a stated view, only the model's own checks can flag a file.
    stated_rows = analyze_paths(calibrated_model, directory, out=root / "out", view="A4C")
    paths = [directory / name for name in RECOGNIZED_VIEWS]
    recognized_rows = analyze_paths(calibrated_model, *paths, out=root / "recognized")
    return pd.concat([stated_rows, recognized_rows.rename(index="recognized {}".format)])


@pytest.mark.parametrize(
    ("name", "ef"),
    [
        *((name, 62) for name in ("control", "control.mp4", "tinted.mp4", "start_trim", "h264")),
        *((name, 62) for name in ("reversed.nrrd", "stack.tif")),
        ("weak", 28),
        ("stop_trim", 28),
    ],
)
def test_clean_cine_is_ok_with_its_ef(results, name, ef):
    assert (results.status[name], results.reason[name]) == ("ok", SYNTHETIC_MODEL_WARNING)
    assert results.ef_low[name] <= ef <= results.ef_high[name] + 1
    assert results.ef[name] == pytest.approx(results.ef["control" if ef == 62 else "weak"], abs=2)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        pytest.param(
            "short_axis",
            "not an apical view",
            marks=pytest.mark.xfail(reason="the 32-pixel model draws a stable ventricle in it"),
        ),
        ("long_axis", "not an apical view"),
        ("lung", "not an apical view"),
        ("apex_down", "orientation"),
        ("cursor", "frozen"),
        ("noise", "frozen"),
        ("shuffled", "out of order"),
        ("zoomed", "cuts off the apex"),
        ("color_doppler.mp4", "Doppler"),
        ("tissue_doppler.mp4", "Doppler"),
        ("dual.mp4", "more than one picture"),
        ("stacked.mp4", "more than one picture"),
        ("wrong_spacing.nii", "pixel spacing"),
    ],
)
def test_unmeasurable_cine_is_flagged_with_its_cause(results, name, cause):
    assert results.status[name] == "review"
    assert cause in results.reason[name]


@pytest.mark.parametrize(("name", "view"), RECOGNIZED_VIEWS.items())
def test_recognition_corrects_orientation_and_skips_other_views(results, name, view):
    row = results.loc[f"recognized {name}"]
    assert (row.view, row.status) == (view, "skipped" if view == "other" else "ok")
    expected_ef = np.nan if view == "other" else results.ef["control"]
    assert row.ef == pytest.approx(expected_ef, abs=0.01, nan_ok=True)


def test_mirrored_cine_is_correct_or_flagged(results):
    row = results.loc["mirrored"]
    assert "orientation" in row.reason or row.ef == pytest.approx(results.ef["control"], abs=5)


def test_mirror_signal_exceeds_limit_only_for_mirrored_frames(prepare_datamodule, phantoms):
    def segment_left_brighter(frames):
        """Return logits that are confident only if the left half of a frame is brighter."""
        left, right = (half.mean((1, 2, 3), keepdim=True) for half in frames.chunk(2, dim=3))
        return (frames - 0.1) * torch.where(left > right, 200, 20)

    data = prepare_datamodule("echonet-dynamic", phantoms["echonet-dynamic"])
    batch = next(iter(data.create_evaluation_dataloader(data.studies["val"][:1])))
    batch["frames"][..., 16:] //= 3
    causes = []
    for frames in (batch["frames"], batch["frames"].flip(-1)):
        signals = segmentation.measure_mask_quality(
            segment_left_brighter, batch | {"frames": frames}
        )[0]
        causes.append(" ".join(quality.check_signals(signals, {quality.MIRRORED: 0.1})))
    assert ["mirrored" in cause for cause in causes] == [False, True]


def test_one_validation_outlier_does_not_loosen_limit():
    values = np.random.default_rng(0).normal(-2, 0.2, 200)
    signals = [{quality.INSTABILITY: value} for value in (*values, 5)]
    assert quality.calibrate_limits(signals) == {quality.INSTABILITY: pytest.approx(-1.3, abs=0.1)}
    assert quality.calibrate_limits(signals[:8]) == {}


def test_format_1_checkpoint_gets_uncalibrated_checks(input_directory):
    scanner.write_dicom(input_directory / "control", CINE)
    scanner.write_dicom(input_directory / "shuffled", np.random.default_rng(0).permutation(CINE))
    scanner.write_dicom(input_directory / "zoomed", np.ascontiguousarray(CINE[:, 28:, 14:-14]))
    rows = analyze_paths(
        load_model("graphecv"), input_directory, out=input_directory.with_name("out")
    )
    assert rows.status.to_dict() == {"control": "ok", "shuffled": "review", "zoomed": "review"}


@pytest.mark.parametrize("paper", ["gemtrans", "echognn", "pulseheart", "mi", "transporter"])
def test_every_video_model_flags_doppler_and_shuffled_frames(paper, input_directory):
    frames = CINE[:40]
    (input_directory / "doppler.mp4").write_bytes(
        scanner.encode_video(add_doppler(frames, np.s_[70:84, 48:62]))
    )
    scanner.write_dicom(input_directory / "shuffled", np.random.default_rng(0).permutation(frames))
    rows = analyze_paths(load_model(paper), input_directory, out=input_directory.with_name("out"))
    assert set(rows.status) == {"review"}
    assert "Doppler" in rows.reason["doppler.mp4"]
    assert "out of order" in rows.reason["shuffled"]


def test_moving_probe_is_not_periodic():
    scene = cv2.GaussianBlur(np.random.default_rng(0).random((8, 400), np.float32), (0, 0), 3)
    indices = np.arange(150)
    for offsets, is_flagged in ((indices // 8, True), (np.abs(indices % 40 - 20) // 4, False)):
        pixels = np.array([scene[:, offset : offset + 200].ravel() for offset in offsets])
        assert ("not periodic" in motion.check_motion(pixels, 50, True)) == is_flagged


def test_layout_classifiers_flag_other_views_and_mirrored_hearts():
    def create_recordings(seeds, view="A4C", step=1):
        recordings = []
        for rng in map(np.random.default_rng, seeds):
            frames = Scan(Heart.random(rng), view, rng).render_frames([0, 9])[..., ::step]
            header = Header(*frames.shape)
            recordings.append(Recording(view, (), header=header, decoded_frames=frames))
        return recordings

    def count_flagged(recordings):
        return sum(any(layout.check_layout(recording, classifiers)) for recording in recordings)

    training = create_recordings(range(40))
    validation = create_recordings(range(40, 70))
    classifiers = layout.fit_classifiers(training, validation, allows_mirror=False)
    assert count_flagged(create_recordings(range(70, 90))) <= 2
    assert count_flagged(create_recordings(range(70, 90), step=-1)) >= 18
    assert count_flagged(create_recordings(range(70, 90), "PSAX")) >= 18
    assert set(layout.fit_classifiers(training, validation, allows_mirror=True)) == {"view"}


def test_phantom_model_gives_review_on_unmarked_files(calibrated_model, tmp_path):
    rows = analyze_paths(
        calibrated_model, scanner.write_dicom(tmp_path / "a", CINE), out=tmp_path / "out"
    )
    assert (rows.status["a"], rows.reason["a"]) == ("review", SYNTHETIC_MODEL_WARNING)


def test_collapsed_calipers_are_flagged(input_directory):
    scan = LongAxisScan(np.random.default_rng(0))
    scanner.write_dicom(
        input_directory / "still", scan.render_frame()[None], PixelSpacing=list(scan.spacing[::-1])
    )
    (input_directory / "uncalibrated.png").write_bytes(still.encode_png(scan.render_frame()))
    rows = analyze_paths(
        load_model("echoglad"), input_directory, out=input_directory.with_name("out")
    )
    assert rows.lvid["still"] < 1  # this checkpoint is almost untrained
    assert set(rows.status) == {"review"}
    assert rows.reason.str.contains("landmarks were probably not found").all()


def test_global_hypokinesis_is_flagged(input_directory):
    for ef in (25.0, 65.0):
        rng = np.random.default_rng(1)
        scan = InfarctScan(replace(steady_heart(rng), ef=ef), None, "A4C", rng, (160, 208))
        scanner.write_dicom(input_directory / f"{ef:.0f}", scan.render_frames())
    model = load_model("mi")
    model.estimator.reset()
    rows = analyze_paths(model, input_directory, out=input_directory.with_name("out"))
    assert rows.reason.str.contains("globally hypokinetic").to_dict() == {25: True, 65: False}


def test_interval_is_specific_to_method_and_views(calibrated_model, input_directory, monkeypatch):
    margins = calibrated_model.metadata.ef_margins
    assert set(margins) == {"single-plane textbook, A4C", "single-plane shared-height, A4C"}
    assert len(set(margins.values())) == 2

    scanner.write_dicom(input_directory / "a", CINE)
    monkeypatch.setitem(calibrated_model.hparams, "ef_method", "shared-height")
    rows = analyze_paths(calibrated_model, input_directory, out=input_directory.with_name("out"))
    row = rows.loc["a"]
    expected = margins["single-plane shared-height, A4C"]
    assert row.ef_high - row.ef == pytest.approx(expected, abs=1e-3)

    uncalibrated = load_model("graphecv", ef_method="shared-height")
    rows = analyze_paths(uncalibrated, input_directory, out=input_directory.with_name("other"))
    row = rows.loc["a"]
    assert pd.notna(row.ef)
    assert row[["ef_low", "ef_high"]].isna().all()


def test_real_exports_give_their_imaging_modes(real_data_directory):
    inputs = load_model("graphecv").inputs
    table = pd.read_csv(real_data_directory / "scanner_exports.csv")
    for row in table[table["mode"].str.endswith("cine")][::2].itertuples():
        path = real_data_directory / "scanner_exports" / row.file
        study = Study("a", "a", None, (preprocessing.inspect_clip(Clip("A4C", (path,))),))
        warnings = preprocessing.load_study(study, inputs, None)[1]
        assert warnings == ([COLOR_DOPPLER_MESSAGE] if "Doppler" in row.mode else []), row.file
        assert bool(study.recordings[0].header.spacing) == (path.suffix == ".dcm")
