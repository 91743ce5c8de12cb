"""`analyze` on scanner exports and manifests, and its consistency with training runs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom.data
import pytest
import scanner

from echo_lightning import media, workflows
from echo_lightning.cli import main
from echo_lightning.data import synthetic
from echo_lightning.data.dataset import EvaluationDataset
from echo_lightning.data.sample_reader import SampleReader
from echo_lightning.data.study import Recording, Study
from echo_lightning.errors import UserError
from echo_lightning.evaluation import conformal
from echo_lightning.inference import pipeline, preprocessing, report
from echo_lightning.inference.clips import Clip
from echo_lightning.media import still
from echo_lightning.media.sector import Sector
from echo_lightning.papers.gemtrans import GEMTrans
from echo_lightning.phantom import Heart, Scan

RNG = np.random.default_rng(2)
FRAMES = Scan(Heart.random(RNG), "A4C", RNG).render_frames()


@pytest.fixture(scope="module")
def model(trained_run_directory):
    return GEMTrans.load_from_checkpoint(
        trained_run_directory / "checkpoints" / "best.ckpt", weights_only=True
    )


@pytest.fixture
def input_directory(tmp_path):
    (tmp_path / "export").mkdir()
    (tmp_path / synthetic.MARKER_FILE_NAME).touch()  # as `synth` marks its phantoms
    return tmp_path / "export"


def analyze_directory(model, input_directory, **options):
    """Return `results.csv`, indexed by file name."""
    out = workflows.analyze_with(
        model, input_directory, out=input_directory.parent / "out", **options
    )
    return pd.read_csv(out / "results.csv", index_col="file").fillna({"reason": ""})


def test_each_exported_file_gets_a_prediction_or_a_reason(
    trained_run_directory, input_directory, capsys
):
    screens = scanner.create_screens(FRAMES, (200, 260), (70, 30))
    tissue = scanner.create_region((70, 30, 181, 141))
    trace = scanner.create_region((0, 0, 259, 199), spatial_format=3)
    scanner.write_dicom(
        input_directory / "cine",
        screens,
        "jpeg",
        FrameTime=20,
        SequenceOfUltrasoundRegions=[tissue],
    )
    scanner.write_dicom(input_directory / "doppler", screens, SequenceOfUltrasoundRegions=[trace])
    scanner.write_dicom(input_directory / "frozen", FRAMES[:1].repeat(60, 0))
    scanner.write_dicom(input_directory / "black", 0 * FRAMES)
    scanner.write_dicom(input_directory / "short", FRAMES[:9], CineRate=12)
    (input_directory / "cut").write_bytes((input_directory / "cine").read_bytes()[:9000])
    (input_directory / "=1+1<img src=x>.png").write_bytes(still.encode_png(FRAMES[0]))
    (input_directory / ".DS_Store").touch()
    shutil.copy(
        pydicom.data.get_testdata_file("test-SR.dcm", download=False), input_directory / "report"
    )
    out = input_directory / "out"
    checkpoint_path = trained_run_directory / "checkpoints/best.ckpt"
    command = ["analyze", str(checkpoint_path), str(input_directory), "--out", str(out)]

    assert main(command) == 0
    rows = pd.read_csv(out / "results.csv", index_col="file")
    reasons = {"doppler": "Doppler", "frozen": "frozen", "black": "no ultrasound", "cut": "damaged"}
    reasons |= {"'=1+1<img src=x>.png": "a still", "report": "no image"}
    expected_statuses = dict.fromkeys(reasons, "skipped") | {"cine": "ok", "short": "review"}
    assert rows.status.to_dict() == expected_statuses
    for name, fragment in reasons.items():
        assert fragment in rows.reason[name]
    assert "12 frames a second" in rows.reason["short"]
    assert "much shorter" in rows.reason["short"]
    metadata = rows.loc["cine", ["frames", "fps", "mm_per_pixel_x", "mm_per_pixel_y"]]
    assert metadata.tolist() == [len(FRAMES), 50, 0.3, 0.3]
    assert rows.loc["short", ["mm_per_pixel_x", "ef_low"]].isna().all()
    assert rows.reason["cine"] == pipeline.SYNTHETIC_MODEL_WARNING

    page = (out / "report.html").read_text()
    assert page.count("not a medical device") == 1
    for fragment in ("What the model saw", "Attention over patches", "&lt;img"):
        assert fragment in page
    all_output = page + (out / "results.csv").read_text() + "".join(capsys.readouterr())
    assert scanner.PATIENT_NAME not in all_output
    assert "<img src=x" not in page
    assert main(command) == 2  # nothing is overwritten


def test_model_input_is_independent_of_screen_layout(model, input_directory):
    scan = Scan(Heart.random(np.random.default_rng(3)), "A4C", RNG, (240, 240))
    cine = scan.render_frames(range(20))
    model_inputs = []
    for name, frames in {
        "plain": cine,
        "left": scanner.create_screens(cine, (330, 480), (60, 40)),
        "small": scanner.create_screens(cine, (300, 400), (150, 60), scale=0.7, background=25),
    }.items():
        path = scanner.write_dicom(input_directory / name, frames, "jpeg")
        recording = preprocessing.inspect_clip(Clip("A4C", (path,)))
        study = Study(name, name, None, (recording,))
        study = preprocessing.load_study(study, model.inputs, model.metadata.appearance)[0]
        reader = SampleReader([study], model.inputs, "pyav", 0, False)
        model_inputs.append(EvaluationDataset([study], reader)[0]["frames"].ravel())
    assert np.corrcoef(model_inputs).min() > 0.97


def test_every_file_that_pydicom_ships_gets_a_status(model, tmp_path):
    pydicom_data = Path(pydicom.data.__file__).parent
    directories = [pydicom_data / name for name in ("test_files", "charset_files", "palettes")]
    out = workflows.analyze_with(model, *directories, out=tmp_path, explain=False)
    rows = pd.read_csv(out / "results.csv")
    assert len(rows) > 150
    assert rows.reason.notna().all()
    assert rows.status[rows.file.str.endswith("examples_ybr_color.dcm")].item() != "skipped"


def test_interrupted_analysis_keeps_its_rows_and_report(model, input_directory, monkeypatch):
    output_directory = input_directory.with_name("out")
    link_target = input_directory.with_name("elsewhere")
    link_target.mkdir()
    (input_directory / "linked").symlink_to(link_target)
    (link_target / "loop").symlink_to(input_directory)
    for name in ("a", "b", "linked/c"):
        scanner.write_dicom(input_directory / name, FRAMES)
    written_names = []
    load_study = preprocessing.load_study

    def load_study_or_interrupt(study, *arguments):
        if study.recordings[0].name == "linked/c":
            written_names.extend(pd.read_csv(output_directory / "results.csv").file)
            raise KeyboardInterrupt
        return load_study(study, *arguments)

    monkeypatch.setattr(preprocessing, "load_study", load_study_or_interrupt)
    monkeypatch.setattr(report, "MAX_EMBEDDED_BYTES", 1)
    with pytest.raises(KeyboardInterrupt):
        analyze_directory(model, input_directory)
    assert written_names == ["a", "b"]
    assert 'href="cases/2.html"' in (output_directory / "report.html").read_text()
    assert "Attention over patches" in (output_directory / "cases" / "2.html").read_text()


def test_two_view_model_requires_a_manifest(phantoms, tiny_model_args, tmp_path):
    root = phantoms["manifest"]
    flags = [*tiny_model_args["gemtrans"], "--model.prototype_epochs=0"]
    flags += ["--data.root", root, "--out", tmp_path]
    run_directory = workflows.fit("--config=gemtrans/stenosis-demo", *flags)
    checkpoint = run_directory / "checkpoints" / "best.ckpt"
    with pytest.raises(UserError, match="list them in a manifest"):
        workflows.analyze(checkpoint, root / "videos", out=tmp_path / "rejected")
    out = workflows.analyze(checkpoint, root / "manifest.csv", out=tmp_path / "out", explain=False)
    rows = pd.read_csv(out / "results.csv", index_col="id")
    assert len(rows) == 12
    assert rows.file[0] == "videos/00000_0.avi; videos/00000_1.avi"
    assert "lacks the PSAX view" in rows.reason[5]


def test_training_on_dicom_crops_the_sector_and_calibrates_an_interval(
    tiny_model_args, input_directory, tmp_path
):
    rows = []
    for index, split in enumerate(["train"] * 5 + ["val"] * 10 + ["test"] * 3):
        rng = np.random.default_rng(index)
        heart = Heart.random(rng)
        frames = Scan(heart, "A4C", rng).render_frames(range(0, 24, 3))
        screens = scanner.create_screens(frames, (160, 220), (40 + 2 * index, 24))
        scanner.write_dicom(input_directory / str(index), screens)
        rows.append((index, heart.ef, split))
    manifest_path = input_directory / "manifest.csv"
    pd.DataFrame(rows, columns=["path", "ef", "split"]).to_csv(manifest_path)
    flags = [*tiny_model_args["gemtrans"], "--data=manifest", "--data.root", input_directory]
    run_directory = workflows.train("gemtrans/demo", *flags, "--out", tmp_path, "--no-test")
    checkpoint = run_directory / "checkpoints" / "best.ckpt"
    predictions = pd.read_csv(run_directory / "predictions.csv")

    margin = abs(predictions.ef - predictions.ef_true).max()  # the 90% conformal quantile of ten
    assert (predictions.ef_high - predictions.ef).tolist() == pytest.approx([margin] * 10, abs=1e-3)
    metrics = json.loads((run_directory / "metrics.json").read_text())["metrics"]
    assert metrics["ef_coverage"]["value"] >= 0.9
    model = GEMTrans.load_from_checkpoint(checkpoint, weights_only=True)
    assert not model.metadata.appearance.cluttered

    out = workflows.analyze(checkpoint, manifest_path, out=tmp_path / "out", explain=False)
    merged = predictions.merge(pd.read_csv(out / "results.csv"), on="id")
    for name in ("ef", "ef_low", "ef_high"):
        assert merged[f"{name}_y"].tolist() == pytest.approx(predictions[name].tolist(), abs=1e-3)
    modified_model = GEMTrans.load_from_checkpoint(checkpoint, weights_only=True, max_clips=1)
    assert modified_model.metadata.ef_margins == {}  # a changed setting invalidates the calibration
    with pytest.raises(UserError, match="sector_only False"):
        GEMTrans.load_from_checkpoint(checkpoint, weights_only=True, sector_only=True)


def test_conformal_intervals_have_90_percent_coverage():
    errors = np.random.default_rng(0).standard_t(3, (4000, 20))
    covered = [abs(row[0]) <= conformal.compute_margin(row[1:]) for row in errors]
    assert np.mean(covered) == pytest.approx(0.9, abs=0.015)
    assert conformal.compute_margin(np.array([*range(8), np.nan])) is None


def test_out_of_distribution_image_gets_a_warning(prepare_datamodule, tmp_path):
    root = workflows.synth("echonet-dynamic", tmp_path / "phantoms", studies=40)
    data = prepare_datamodule("echonet-dynamic", root)
    statistics = data.image_statistics
    for study in data.studies["test"]:
        assert list(statistics.check_recording(study.recordings[0], check_timing=False)) == []
    for frames, fragment in ((FRAMES[:, ::-1], "orientation"), (FRAMES // 8, "darker")):
        outlier = Recording("A4C", (), header=media.Header(*frames.shape), decoded_frames=frames)
        assert fragment in " ".join(statistics.check_recording(outlier, check_timing=False))


def test_crop_of_real_cine_is_independent_of_background(real_data_directory):
    directory = real_data_directory / "camus_originals" / "nifti"
    path = next(directory.rglob("*_4CH_half_sequence.nii.gz"))
    frames = media.read_frames(path, range(0, 20, 4))
    for background in (0, 25):
        screens = scanner.create_screens(frames, (600, 800), (150, 90), background=background)
        crop_box = Sector.from_frames(screens).crop_box
        assert crop_box == pytest.approx((150, 90, 150 + 549, 90 + 389), abs=6)


def test_predict_and_analyze_agree_on_dicom(trained_run_directory, model, input_directory):
    screens = scanner.create_screens(FRAMES, (200, 260), (70, 30))
    scanner.write_dicom(input_directory / "cine", screens)
    manifest_path = input_directory.with_name("one.csv")
    manifest_path.write_text("path\nexport/cine")
    flags = ["--ckpt_path", trained_run_directory / "checkpoints" / "best.ckpt"]
    flags += ["--out", input_directory.with_name("runs")]
    run_directory = workflows.predict(*flags, "--data=manifest", "--data.root", manifest_path)
    expected = pd.read_csv(run_directory / "predictions.csv").ef.item()
    actual = analyze_directory(model, input_directory, explain=False).ef.item()
    assert actual == pytest.approx(expected, abs=1e-3)
