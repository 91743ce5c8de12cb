"""`analyze apical-lv` on real scanner exports, and on CAMUS sequences written as DICOM."""

import numpy as np
import pandas as pd
import pytest
import scanner

from echo_lightning import media, workflows
from echo_lightning.cardiac import ejection
from echo_lightning.cardiac.beats import Beat
from echo_lightning.cardiac.cine import measure_cine
from echo_lightning.cardiac.study_measurement import measure_study
from echo_lightning.media.labels import read_labels


def analyze_directory(directory, out):
    workflows.analyze("apical-lv", directory, out=out, explain=False)
    return pd.read_csv(out / "results.csv", index_col="file"), pd.read_csv(out / "studies.csv")


def measure_reference(path, view_name, fps):
    """Measure the reference masks of a half beat, which runs from ED to ES or the reverse."""
    header = media.read_header(path)
    mask_path = path.with_name(path.name.replace(".nii", "_gt.nii"))
    label_maps = read_labels(mask_path, range(header.frame_count), path)
    es, ed = sorted((0, len(label_maps) - 1), key=lambda frame: np.sum(label_maps[frame] == 1))
    view = ejection.View(
        view_name, dict(enumerate(label_maps == 1)), [Beat(ed, es)], header.spacing
    )
    return measure_cine(view, dict(enumerate(label_maps)), np.ones(header.shape, np.uint8), fps)


def test_scanner_exports_give_ef_only_for_apical_views(real_data_directory, tmp_path):
    table = pd.read_csv(real_data_directory / "scanner_exports.csv", index_col="file")
    rows, studies = analyze_directory(real_data_directory / "scanner_exports", tmp_path)
    rows = rows.loc[table.index]
    is_apical = table.view.isin(["apical", "A4C"])
    is_zoomed = table.index.str.startswith("acuson")
    full_sector_rows = rows[is_apical & ~is_zoomed]
    assert rows.ef[~is_apical].isna().all()
    assert full_sector_rows[["status", "view"]].to_numpy().tolist() == [["ok", "A4C"]] * 3
    assert rows.ef[is_apical & is_zoomed].notna().sum() >= 8
    assert studies.study.str.startswith("study-001-stage-").sum() == 4


def test_shuffled_sequences_are_paired_and_match_their_masks(real_data_directory, tmp_path):
    paths = sorted((real_data_directory / "camus_sequences").glob("*/*_half_sequence.nii.gz"))
    (tmp_path / "export").mkdir()
    references = {}
    file_names = {}
    for number, path in zip(np.random.default_rng(0).permutation(len(paths)), paths, strict=True):
        patient, chambers = path.name.split("_")[:2]
        settings = (path.parent / f"Info_{chambers}.cfg").read_text()
        fps = float(settings.partition("FrameRate:")[2].split()[0])
        header = media.read_header(path)
        frames = media.read_frames(path, range(header.frame_count))
        screens = scanner.create_screens(frames, np.add(header.shape, (130, 220)), (110, 70))
        region = scanner.create_region(
            (110, 70, 109 + header.width, 69 + header.height), header.spacing
        )
        name = f"IM{number:04}"
        scanner.write_dicom(
            tmp_path / "export" / name,
            screens,
            FrameTime=round(1000 / fps, 3),
            SequenceOfUltrasoundRegions=[region],
            StudyInstanceUID=f"1.2.{int(patient[-4:])}",
        )
        view = f"A{chambers[0]}C"
        references[name] = measure_reference(path, view, fps)
        file_names.setdefault(patient, {})[view] = name
    rows, studies = analyze_directory(tmp_path / "export", tmp_path / "out")

    errors = []
    for patient, names in file_names.items():
        if len(names) == 2:
            (row,) = studies[studies.a4c_file == names["A4C"]].itertuples()
            assert row.a2c_file == names["A2C"]
            expected = measure_study([references[name] for name in names.values()]).ejection
            errors.append((patient, row.ef - expected.ef, row.edv_ml / expected.edv - 1))
    errors = pd.DataFrame(errors, columns=["patient", "ef", "edv"]).set_index("patient")
    strain_errors = rows.strain - pd.Series(
        {name: cine.strain for name, cine in references.items()}
    )
    assert len(errors) == 6
    assert errors.ef.abs().mean() < 5
    assert errors.edv.abs().mean() < 0.1
    assert strain_errors.abs().mean(skipna=False) == pytest.approx(0, abs=2.5)
