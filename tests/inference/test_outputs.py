"""What `analyze` and run reports write: no identifying pixels or paths, and resumable batches."""

import tracemalloc
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import scanner

from echo_lightning import papers, workflows
from echo_lightning.cli import main
from echo_lightning.errors import UserError
from echo_lightning.evaluation import pictures
from echo_lightning.evaluation.reporting.report import redact_paths
from echo_lightning.inference import preprocessing, writer
from echo_lightning.phantom import Heart, Scan

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format1"
RNG = np.random.default_rng(2)
SCAN = Scan(Heart.random(RNG), "A4C", RNG)
FRAMES = SCAN.render_frames(range(40))
BANNER_ROWS = 28


def load_model(paper):
    return papers.get_model_class(paper).load_from_checkpoint(FORMAT_1 / paper / "best.ckpt")


def read_results(directory):
    return pd.read_csv(directory / "results.csv", index_col="file", dtype={"id": str})


def create_screens(frames):
    """Add a white banner above the frames, which are clipped to gray level 180."""
    screens = np.pad(np.minimum(frames, 180), ((0, 0), (60, 0), (30, 30)))
    screens[:, :BANNER_ROWS] = 255
    return screens


@pytest.fixture
def rendered_images(monkeypatch):
    """The 8-bit gray images that figures draw, and the frames of the WebP figures."""
    images = []
    render = pictures.Picture.to_data_uri

    def record_images(picture):
        if isinstance(picture.figure, bytes):
            images.append(
                cv2.imdecode(np.frombuffer(picture.figure, np.uint8), cv2.IMREAD_GRAYSCALE)
            )
        else:
            arrays = (image.get_array() for axes in picture.figure.axes for image in axes.images)
            images.extend(array for array in arrays if array.dtype == np.uint8)
        return render(picture)

    monkeypatch.setattr(pictures.Picture, "to_data_uri", record_images)
    return images


def assert_banner_is_absent(images):
    assert len(images) >= 2
    for image in images:
        assert image.max() > 40
        assert np.median(image[: len(image) // 8]) < 200


@pytest.mark.parametrize(
    "paper", [path.parent.name for path in sorted(FORMAT_1.glob("*/best.ckpt"))]
)
def test_figures_hide_banner_from_full_screen_model(paper, tmp_path, rendered_images):
    model = load_model(paper)
    margins = [[0] * 4, [0] * 4, [1] * 4]  # disables cropping
    model.metadata.appearance = replace(model.metadata.appearance, cluttered=True, margins=margins)
    path = scanner.write_dicom(tmp_path / "a", create_screens(FRAMES))
    workflows.analyze_with(model, path, out=tmp_path / "out")
    assert_banner_is_absent(rendered_images)


def test_run_report_hides_banner_and_absolute_paths(tiny_model_args, tmp_path, rendered_images):
    directory = tmp_path / "Ada Quillfeather"
    directory.mkdir()
    rows = []
    for index, split in enumerate(["train", "train", "val", "test"]):
        path = scanner.write_container(directory / f"{index}.avi", create_screens(FRAMES[index::4]))
        rows.append((path, split, 30 + 10 * index))
    pd.DataFrame(rows, columns=["path", "split", "ef"]).to_csv(directory / "manifest.csv")
    flags = [*tiny_model_args["gemtrans"], "--model.prototype_epochs=1"]
    flags += ["--data=manifest", "--data.root", directory / "manifest.csv"]
    train_directory = workflows.train("gemtrans/demo", *flags, "--out", directory / "runs")
    checkpoint = train_directory / "checkpoints/best.ckpt"
    config_path = train_directory / "config.yaml"
    test_directory = workflows.test("--config", config_path, "--ckpt_path", checkpoint)
    analysis_directory = workflows.analyze(checkpoint, rows[0][0], rows[1][0], out=tmp_path / "out")

    assert_banner_is_absent(rendered_images)
    for output_directory in (train_directory, test_directory, analysis_directory):
        page = (output_directory / "report.html").read_text()
        assert tmp_path.name not in page
        assert "Quillfeather" not in page
    assert read_results(analysis_directory).index.tolist() == ["0.avi", "1.avi"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("root: /home/a b/data.csv\nout: /runs", "root: …/data.csv\nout: …/runs"),
        ("Left out: 2 (/a/b/1.avi, C:\\a\\2.avi)", "Left out: 2 (…/1.avi, …/2.avi)"),
        ("val/ef_mae in videos/a.avi, 1 / 2", "val/ef_mae in videos/a.avi, 1 / 2"),
    ],
)
def test_redact_paths_keeps_only_last_part(text, expected):
    assert redact_paths(text) == expected


def test_resume_analyzes_only_remaining_files(tmp_path, monkeypatch):
    monkeypatch.setattr(pictures.Picture, "to_data_uri", lambda _: "data:,")  # saves time
    input_directory = tmp_path / "export"
    input_directory.mkdir()
    for index, name in enumerate(["=a", "b", "c", "d"]):
        scanner.write_dicom(input_directory / name, FRAMES[index:])
    model = load_model("gemtrans")
    reference_directory = workflows.analyze_with(model, input_directory, out=tmp_path / "reference")
    expected = read_results(reference_directory)

    failures = {"b": MemoryError, "d": KeyboardInterrupt}
    loaded_names = []
    load_study = preprocessing.load_study

    def load_or_fail(study, *arguments):
        loaded_names.append(study.recordings[0].files[0].name)
        if loaded_names[-1] in failures:
            raise failures.pop(loaded_names[-1])
        return load_study(study, *arguments)

    monkeypatch.setattr(preprocessing, "load_study", load_or_fail)
    out = tmp_path / "out"
    with pytest.raises(KeyboardInterrupt):
        workflows.analyze_with(model, input_directory, out=out)
    assert "not enough memory" in read_results(out).reason["b"]
    assert "Incomplete" in (out / "report.html").read_text()

    with (out / writer.JOURNAL_NAME).open("a") as journal:
        journal.write('{"name": "d", "num')  # an incomplete line, as after SIGKILL
    loaded_names.clear()
    checkpoint = FORMAT_1 / "gemtrans/best.ckpt"
    command = ["analyze", str(checkpoint), str(input_directory), "--out", str(out)]
    assert main([*command, "--resume"]) == 0
    assert loaded_names == ["b", "d"]
    pd.testing.assert_frame_equal(read_results(out), expected)
    page = (out / "report.html").read_text()
    assert "Incomplete" not in page
    assert page.count('<h3 id="case-') == 4

    with pytest.raises(UserError, match="another model"):
        workflows.analyze_with(load_model("echognn"), input_directory, out=out, resume=True)
    scanner.write_dicom(input_directory / "c", FRAMES[::-1].copy())
    with pytest.raises(UserError, match="c has changed"):
        workflows.analyze_with(model, input_directory, out=out, resume=True)


def test_large_cine_is_streamed_with_same_result(tmp_path, monkeypatch):
    frames = np.tile(FRAMES, (15, 1, 1)).repeat(3, axis=1).repeat(3, axis=2)
    path = scanner.write_dicom(tmp_path / "a", frames)
    model = load_model("gemtrans")
    expected = read_results(workflows.analyze_with(model, path, out=tmp_path / "a1", explain=False))

    monkeypatch.setattr(preprocessing, "MAX_DECODED_BYTES", 0)
    tracemalloc.start()
    out = workflows.analyze_with(model, path, out=tmp_path / "a2", explain=False)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    pd.testing.assert_frame_equal(read_results(out), expected)
    assert peak_bytes < frames.nbytes / 3
