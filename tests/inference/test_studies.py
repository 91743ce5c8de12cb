"""`analyze apical-lv`: from an unsorted export to one row per study, and the correction loop."""

import re
import shutil
from dataclasses import replace

import av
import numpy as np
import pandas as pd
import pytest
import scanner
import SimpleITK as sitk
import slicerio

from echo_lightning import weights, workflows
from echo_lightning.cardiac import ejection
from echo_lightning.cardiac.beats import Beat
from echo_lightning.cli import main
from echo_lightning.errors import UserError
from echo_lightning.inference import cines, preprocessing
from echo_lightning.phantom import Heart, Scan
from echo_lightning.phantom.surface import LungScan

HEARTS = {
    name: replace(Heart.random(np.random.default_rng(seed)), ef=ef, heart_rate=75.0)
    for name, seed, ef in (("normal", 4, 62.0), ("reduced", 6, 30.0))
}
SCREEN_SHAPE = (200, 260)
CORNER = (70, 30)


def simulate_screens(heart_name, view, seed=5):
    """Return one beat at 20 frames per second, from just before ED, on a scanner's screen."""
    scan = Scan(HEARTS[heart_name], view, np.random.default_rng(seed), (128, 128), fps=20)
    frames = scan.render_frames(range(scan.ed + scan.period - 2, scan.ed + 2 * scan.period + 3))
    return scanner.create_screens(frames, SCREEN_SHAPE, CORNER)


def write_cine(path, screens, uid, **tags):
    spacing = [150 / 128] * 2
    frames = np.ascontiguousarray(screens)
    return scanner.write_dicom(
        path, frames, FrameTime=50, PixelSpacing=spacing, StudyInstanceUID=uid, **tags
    )


def read_table(directory, name, index):
    return pd.read_csv(directory / f"{name}.csv", index_col=index, converters={"reason": str})


@pytest.fixture(scope="module")
def model():
    return workflows.load_model("apical-lv")


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    """Two patients' exams, interleaved. The second has only A4C, and the third no heart."""
    directory = tmp_path_factory.mktemp("export")
    write_cine(directory / "a", simulate_screens("normal", "A2C"), "1.2.1")
    write_cine(directory / "b", simulate_screens("reduced", "A4C"), "1.2.2")
    write_cine(directory / "c", simulate_screens("normal", "PSAX"), "1.2.1")
    write_cine(directory / "d", simulate_screens("normal", "A4C"), "1.2.1")
    write_cine(directory / "e", LungScan(0, np.random.default_rng(0)).render_frames(), "1.2.3")
    return directory


@pytest.fixture(scope="module")
def output_directory(export_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("analysis") / "results"
    assert main(["analyze", "apical-lv", str(export_directory), "--out", str(directory)]) == 0
    return directory


def test_views_are_recognized_and_other_views_get_no_ef(output_directory):
    rows = read_table(output_directory, "results", "file")
    assert rows.view.tolist() == ["A2C", "A4C", "other", "A4C", "other"]
    assert rows.study.tolist() == [f"study-00{number}" for number in (1, 2, 1, 1, 3)]
    assert rows.ef.notna().tolist() == (rows.view != "other").tolist()
    assert rows.view_confidence.between(0.5, 1).all()
    assert rows.ed_frame["d"] % 16 == pytest.approx(2, abs=1)  # a beat has 16 frames


def test_studies_are_biplane_or_say_that_they_are_not(output_directory):
    studies = read_table(output_directory, "studies", "study")
    biplane, single_plane, unmeasured = (row for _, row in studies.iterrows())
    assert (biplane.a4c_file, biplane.a2c_file, biplane.ef_method) == ("d", "a", "biplane textbook")
    assert biplane.ef_low < 62 < biplane.ef_high
    assert biplane.sv_ml == pytest.approx(biplane.edv_ml - biplane.esv_ml, abs=1e-3)
    assert biplane.heart_rate == pytest.approx(75, abs=6)
    assert biplane.gls < single_plane.gls < 0
    assert single_plane.ef_method == "single-plane textbook"
    assert single_plane.ef_low < 30 < single_plane.ef_high
    assert "no A2C cine" in single_plane.reason
    assert unmeasured.status == "skipped"
    assert np.isnan(unmeasured.ef)


def test_report_has_studies_files_videos_and_license(output_directory):
    page = (output_directory / "report.html").read_text()
    assert page.index("<h2>Studies") < page.index("<h2>Files") < page.index('id="study-1"')
    assert page.count('class="thumbnail"') == 5
    assert "CC BY-NC-SA 4.0" in page
    assert "Leclerc" in page
    video_paths = re.findall(r'<video src="([^"]+)"', page)
    assert len(video_paths) == 3
    for path in video_paths:
        with av.open(output_directory / path) as container:
            assert container.streams.video[0].codec_context.name == "h264"


def test_outputs_contain_no_identifier_or_burned_in_text(output_directory):
    assert not (output_directory / "identifiers.csv").exists()
    for path in output_directory.rglob("*.*"):
        assert scanner.PATIENT_NAME.encode() not in path.read_bytes()
        assert b"1.2.1" not in path.read_bytes() or path.suffix in (".mp4", ".nrrd")
    clip_id = read_table(output_directory, "results", "file").id["d"]
    image = sitk.GetArrayFromImage(sitk.ReadImage(output_directory / f"masks/{clip_id}.nrrd"))
    assert image.shape[1:] == SCREEN_SHAPE
    assert image.max() > 100
    assert not image[:, :20].any()  # the banner
    assert not image[:, -15:].any()  # the ECG


def test_still_of_another_view_is_not_shown(model, tmp_path):
    path = write_cine(tmp_path / "a", simulate_screens("normal", "PSAX")[:1], "1.2.1")
    out = workflows.analyze_with(model, path, out=tmp_path / "out")
    assert read_table(out, "results", "file").view["a"] == "other"
    assert "<img" not in (out / "report.html").read_text()


def test_identifier_table_is_opt_in(model, export_directory, tmp_path):
    path = export_directory / "e"
    workflows.analyze_with(model, path, out=tmp_path, explain=False, identifiers=True)
    row = read_table(tmp_path, "identifiers", "study").loc["study-001"]
    assert (row.study_instance_uid, row.patient_id) == ("1.2.3", f"{scanner.PATIENT_NAME}-7")


@pytest.mark.parametrize(
    ("axes", "orientation"),
    [((2,), "mirrored"), ((1,), "apex down"), ((1, 2), "mirrored and apex down")],
)
def test_flipped_cine_is_corrected(model, output_directory, tmp_path, axes, orientation):
    path = write_cine(tmp_path / "d", np.flip(simulate_screens("normal", "A4C"), axes), "1.2.1")
    out = workflows.analyze_with(model, path, out=tmp_path / "out", explain=False)
    actual, expected = (
        read_table(directory, "results", "file").loc["d"] for directory in (out, output_directory)
    )
    assert (actual.view, actual.orientation) == ("A4C", orientation)
    assert actual.ef == pytest.approx(expected.ef, abs=0.01)
    actual_masks, expected_masks = (
        sitk.GetArrayFromImage(sitk.ReadImage(directory / f"masks/{row.id}.seg.nrrd"))
        for directory, row in ((out, actual), (output_directory, expected))
    )
    np.testing.assert_array_equal(actual_masks, np.flip(expected_masks, axes))


def test_corrected_draft_manifest_changes_only_its_edits(model, output_directory, tmp_path):
    draft = pd.read_csv(output_directory / "draft-manifest.csv")
    assert draft.view.tolist() == ["A2C", "A4C", "other", "A4C", "other"]
    draft.loc[1, "view"] = "Other"
    edited_path = output_directory / "edited.csv"
    draft.to_csv(edited_path, sep=";", decimal=",", index=False)
    workflows.analyze_with(model, edited_path, out=tmp_path, explain=False)
    actual, expected = (
        read_table(directory, "studies", "study") for directory in (tmp_path, output_directory)
    )
    assert actual.status["study-002"] == "skipped"
    assert actual.a4c_file["study-001"] == "d"
    columns = ["ef", "ef_low", "edv_ml", "gls"]
    assert actual.loc["study-001", columns].tolist() == expected.loc["study-001", columns].tolist()


def test_best_clip_of_a_view_is_selected(model, tmp_path):
    screens = simulate_screens("normal", "A4C")
    (tmp_path / "export").mkdir()
    write_cine(tmp_path / "export/a", screens[4:8], "1.2.1")  # part of a systole
    write_cine(tmp_path / "export/b", screens, "1.2.1")
    write_cine(tmp_path / "export/c", np.random.default_rng(0).permutation(screens), "1.2.1")
    out = workflows.analyze_with(model, tmp_path / "export", out=tmp_path / "out", explain=False)
    assert read_table(out, "studies", "study").a4c_file.tolist() == ["b"]


def test_directory_of_several_patients_videos_is_not_an_ok_study(model, tmp_path):
    clips = {"mixed/a": "normal", "mixed/b": "reduced", "single/a": "normal"}
    for name, heart_name in clips.items():
        path = tmp_path / "export" / f"{name}.avi"
        path.parent.mkdir(parents=True, exist_ok=True)
        scanner.write_container(path, simulate_screens(heart_name, "A4C"), fps=20)
    out = workflows.analyze_with(model, tmp_path / "export", out=tmp_path / "out", explain=False)
    studies = read_table(out, "studies", "study")
    assert studies.reason.str.contains("different patients").tolist() == [True, False]
    assert studies.status.tolist() == ["review", "ok"]


def test_resume_completes_a_study_and_keeps_an_edited_draft(
    model, export_directory, output_directory, tmp_path, monkeypatch
):
    load_study = preprocessing.load_study

    def load_or_interrupt(study, *arguments):
        if study.recordings[0].name == "d":
            raise KeyboardInterrupt
        return load_study(study, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(preprocessing, "load_study", load_or_interrupt)
        with pytest.raises(KeyboardInterrupt):
            workflows.analyze_with(model, export_directory, out=tmp_path, explain=False)
    assert read_table(tmp_path, "studies", "study").a4c_file.isna()["study-001"]
    edited_draft = (tmp_path / "draft-manifest.csv").read_text().replace("A2C", "A4C")
    (tmp_path / "draft-manifest.csv").write_text(edited_draft)

    workflows.analyze_with(model, export_directory, out=tmp_path, explain=False, resume=True)
    assert (tmp_path / "studies.csv").read_text() == (output_directory / "studies.csv").read_text()
    assert (tmp_path / "draft-manifest.csv").read_text() == edited_draft
    assert len(pd.read_csv(tmp_path / "draft-manifest-2.csv")) == 5


def test_unedited_masks_give_the_same_results(model, export_directory, output_directory, tmp_path):
    workflows.analyze_with(
        model, export_directory, out=tmp_path, explain=False, masks=output_directory / "masks"
    )
    for name in ("results.csv", "studies.csv"):
        assert (tmp_path / name).read_text() == (output_directory / name).read_text()


@pytest.mark.parametrize("is_sparse", [False, True])
def test_edited_es_mask_sets_the_ef(model, export_directory, output_directory, tmp_path, is_sparse):
    original = read_table(output_directory, "results", "file").loc["d"]
    ed, es = int(original.ed_frame), int(original.es_frame)
    name = f"{original.id}.seg.nrrd"
    segmentation = slicerio.read_segmentation(str(output_directory / "masks" / name))
    volume = segmentation["voxels"].T  # a view, as (T, H, W)
    volume[es] = volume[es - 2]
    if is_sparse:
        volume[[frame not in (ed, es) for frame in range(len(volume))]] = 0
    (tmp_path / "edited").mkdir()
    slicerio.write_segmentation(str(tmp_path / "edited" / name), segmentation)

    path = export_directory / "d"  # alone, so that its row number differs
    out = workflows.analyze_with(model, path, out=tmp_path / "out", masks=tmp_path / "edited")
    view = ejection.View("A4C", dict(enumerate(volume == 1)), [Beat(ed, es)])
    expected_ef = ejection.measure([view]).ef
    assert expected_ef < original.ef - 5
    for row in (read_table(out, "results", "file").iloc[0], read_table(out, "studies", 0).iloc[0]):
        assert row.ef == pytest.approx(expected_ef, abs=0.1)
        assert row.corrected
        assert np.isnan(row.ef_low)


def test_tracing_of_other_frames_keeps_the_ef_and_its_interval(
    model, export_directory, output_directory, tmp_path
):
    expected = read_table(output_directory, "results", "file").loc["d"]
    name = f"{expected.id}.seg.nrrd"
    segmentation = slicerio.read_segmentation(str(output_directory / "masks" / name))
    volume = segmentation["voxels"].T
    traced_frames = (expected.es_frame - 1, expected.es_frame + 1)
    volume[[frame not in traced_frames for frame in range(len(volume))]] = 0
    (tmp_path / "edited").mkdir()
    slicerio.write_segmentation(str(tmp_path / "edited" / name), segmentation)
    options = {"out": tmp_path / "out", "masks": tmp_path / "edited", "explain": False}
    out = workflows.analyze_with(model, export_directory / "d", **options)
    actual = read_table(out, "results", "file").loc["d"]
    assert (actual.ef, actual.ef_low) == (expected.ef, expected.ef_low)


def test_unreadable_mask_file_puts_its_study_in_review(
    model, export_directory, output_directory, tmp_path
):
    clip_id = read_table(output_directory, "results", "file").id["a"]
    (tmp_path / "edited").mkdir()
    (tmp_path / "edited" / f"{clip_id}.seg.nrrd").write_text("damaged")
    paths = (export_directory / "a", export_directory / "d")
    out = workflows.analyze_with(model, *paths, out=tmp_path / "out", masks=tmp_path / "edited")
    (row,) = read_table(out, "studies", "study").itertuples()
    assert (row.status, row.ef_method) == ("review", "single-plane textbook")
    assert "edited masks of a were not measured" in row.reason
    assert tmp_path.name not in row.reason


def test_manifest_study_with_a_view_that_the_model_lacks(export_directory, tmp_path):
    model = workflows.load_model("apical-lv", "--model.views=[A4C]")
    rows = {"path": [export_directory / "a", export_directory / "d"], "view": ["A2C", "A4C"]}
    manifest = pd.DataFrame(rows).assign(study="one")
    manifest.to_csv(tmp_path / "studies.csv", index=False)
    options = {"out": tmp_path / "out", "explain": False}
    out = workflows.analyze_with(model, tmp_path / "studies.csv", **options)
    assert read_table(out, "studies", "study").ef_method["one"] == "single-plane textbook"
    assert (out / f"masks/{read_table(out, 'results', 'id').clip_ids['one']}.seg.nrrd").exists()

    manifest.assign(spacing=0.5).to_csv(tmp_path / "studies.csv", index=False)
    with pytest.raises(UserError, match="has changed"):
        workflows.analyze_with(model, tmp_path / "studies.csv", **options, resume=True)


def test_oversized_cine_is_measured_without_volumes(
    model, export_directory, output_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(cines, "MAX_EXPORTED_PIXELS", 0)
    workflows.analyze_with(model, export_directory / "d", out=tmp_path)
    expected = read_table(output_directory, "results", "file").ef["d"]
    assert read_table(tmp_path, "results", "file").ef["d"] == expected
    assert not [*tmp_path.rglob("*.nrrd"), *tmp_path.rglob("*.mp4")]


def test_invalid_mask_directory_is_rejected(model, export_directory, output_directory, tmp_path):
    masks = output_directory / "masks"
    with pytest.raises(UserError, match="no mask volume for these files"):
        workflows.analyze_with(model, export_directory / "e", out=tmp_path / "out", masks=masks)
    with pytest.raises(UserError, match="inside --out"):
        workflows.analyze_with(model, export_directory, out=output_directory, masks=masks)
    path = next(masks.glob("*.seg.nrrd"))
    for name in (path.name, path.name.replace(".seg", "_1.seg")):
        shutil.copy(path, tmp_path / name)
    with pytest.raises(UserError, match="keep one"):
        workflows.analyze_with(model, export_directory, out=tmp_path.with_name("x"), masks=tmp_path)
    assert not (tmp_path / "out").exists()


def test_exported_volumes_fine_tune_the_bundled_model(output_directory, tmp_path):
    clip_ids = read_table(output_directory, "results", "file").id[["b", "d"]]
    paths = [output_directory / "masks" / clip_id for clip_id in clip_ids]
    table = pd.DataFrame(
        {
            "path": [f"{path}.nrrd" for path in paths],
            "mask": [f"{path}.seg.nrrd" for path in paths],
            "split": ["train", "val"],
        }
    )
    table.to_csv(tmp_path / "manifest.csv", index=False)
    flags = ["--data=manifest", "--data.root", tmp_path, "--trainer.max_epochs=1", "--no-test"]
    run_directory = workflows.train("apical-lv", *flags, "--out", tmp_path / "runs")
    assert "init_from: apical-lv" in (run_directory / "config.yaml").read_text()
    fine_tuned = workflows.load_model(run_directory / "checkpoints/best.ckpt")
    assert fine_tuned.metadata.license == weights.APICAL_LV_LICENSE
    assert fine_tuned.metadata.initial_score > 0.97  # its own masks, in the framing that it knows


def test_two_view_model_pairs_clips_and_detects_their_phases(
    export_directory, phantoms, tiny_model_args, tmp_path
):
    flags = [*tiny_model_args["gemtrans"], "--data.root", phantoms["camus"], "--out", tmp_path]
    run_directory = workflows.fit("--config=gemtrans/camus-cpu", *flags)
    checkpoint = run_directory / "checkpoints/best.ckpt"
    out = workflows.analyze(checkpoint, export_directory, out=tmp_path / "out", explain=False)
    rows = read_table(out, "results", "file")
    assert rows.ef.notna().to_dict() == {"a; d": True, "b": True, "c": False, "e": False}
    assert "lacks the A2C view" in rows.reason["b"]
    assert read_table(out, "studies", "study").ef["study-001"] == rows.ef["a; d"]


def test_bundled_weights_are_small_and_hold_no_training_state():
    paths = [*weights.CHECKPOINT_PATHS.values(), weights.VIEW_CLASSIFIER_PATH]
    assert sum(path.stat().st_size for path in paths) <= 12_000_000
    assert b"optimizer_states" not in paths[0].read_bytes()
