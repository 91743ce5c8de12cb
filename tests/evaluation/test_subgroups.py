"""Subgroup labels and metrics, on hand-written prediction rows."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from echo_lightning.data.study import Study
from echo_lightning.evaluation.ef import EF
from echo_lightning.evaluation.prediction_rows import create_clip_rows
from echo_lightning.evaluation.subgroups import assign_subgroup_labels, compute_subgroups


def create_study_rows(errors, **metadata):
    ids = [f"s{index}" for index in range(len(errors))]
    columns = {"id": ids, "patient": ids, "ef": np.add(50.0, errors), "ef_true": 50.0}
    columns |= {f"subgroup.{name}": values for name, values in metadata.items()}
    return pd.DataFrame(columns).assign(ef_baseline=57.0)


def count_labels(values):
    return list(assign_subgroup_labels(pd.Series(values)).value_counts().items())


def test_subgroups_have_count_value_interval_and_baseline():
    rows = create_study_rows([1, 3, 10, 20, 5], sex=["M", "M", "F", "F", ""])
    subgroups, notes = compute_subgroups(EF, rows)

    actual = [
        (subgroup.label, subgroup.study_count, *subgroup.scores["ef_mae"].statistics.values())
        for subgroup in subgroups["sex"]
    ]
    assert actual == [
        ("F", 2, 15, 10, 20, 7),
        ("M", 2, 2, 1, 3, 7),
        ("(missing)", 1, 5, None, None, 7),
    ]
    assert not notes


def test_detail_metrics_have_no_subgroup_interval():
    task = replace(EF, metrics=(replace(EF.monitor("ef_mae"), is_detail=True),))
    subgroups, _ = compute_subgroups(task, create_study_rows([1, 3], sex=["F", "F"]))
    expected = {"value": 2, "low": None, "high": None, "baseline": 7}
    assert subgroups["sex"][0].scores["ef_mae"].statistics == expected


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (
            [*map(str, range(41, 61)), None],
            [
                ("below 46", 5),
                ("46 to below 51", 5),
                ("51 to below 56", 5),
                ("56 and above", 5),
                ("(missing)", 1),
            ],
        ),
        (["0"] * 60 + [*map(str, range(1, 14))], [("below 1", 60), ("1 and above", 13)]),
        (["10", "9", "007", "9"], [("007", 1), ("9", 2), ("10", 1)]),
        (["", None], [("(missing)", 2)]),
    ],
    ids=["quartiles", "skewed", "few numbers", "all missing"],
)
def test_labels_are_binned_and_ordered(values, expected):
    assert count_labels(values) == expected


@pytest.mark.parametrize("template", ["operator {}", "{:03}"])
def test_column_with_many_values_is_skipped_with_note(template):
    rows = create_study_rows(range(13), operator=[template.format(index) for index in range(13)])
    subgroups, notes = compute_subgroups(EF, rows)
    assert not subgroups
    assert notes == [
        "Metrics by operator are omitted: it has 13 distinct values, and the limit is 12"
    ]


def test_metadata_stays_text_and_does_not_replace_outputs():
    study = Study("a", "a", "test", (), ef=55.0, metadata={"ef": "007", "id": "x"})
    batch = {"study": [study, study], "video": np.array([0, 1]), "clip": np.array([0, 0])}
    clips = create_clip_rows(batch, {"ef": [40.0, 50.0]}, ["ef"], {})
    videos, _ = EF.aggregate_videos(clips)

    row = EF.aggregate_studies(videos).iloc[0]
    assert row[["id", "ef", "subgroup.id", "subgroup.ef"]].tolist() == ["a", 45, "x", "007"]
