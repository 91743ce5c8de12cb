"""Aggregation of clip rows into video and study rows."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

from echo_lightning.data.study import CAVITY
from echo_lightning.evaluation.aggregation import Aggregation
from echo_lightning.evaluation.ef import EF
from echo_lightning.evaluation.segmentation import create_image_metric, create_segmentation_task


def create_video_rows(**columns) -> pd.DataFrame:
    """Create the video rows of one study."""
    rows = pd.DataFrame(columns)
    return rows.assign(id="a", patient="a", video=range(len(rows)))


def aggregate_study(aggregation: Aggregation, **columns) -> pd.Series:
    task = replace(EF, aggregation=aggregation)
    return task.aggregate_studies(create_video_rows(**columns)).iloc[0]


def test_clips_are_averaged_into_videos_and_videos_into_studies():
    clips = pd.DataFrame(
        [("a", 0, 0, 10), ("a", 0, 1, 20), ("a", 0, 2, 30), ("a", 1, 0, 60), ("b", 0, 0, 5)],
        columns=["id", "video", "clip", "ef"],
    ).assign(patient="p")
    padded_clips = pd.concat([clips, clips[:1]])  # a distributed sampler repeats samples
    videos, files = EF.aggregate_videos(padded_clips)
    assert videos["ef"].tolist() == [20, 60, 5]
    assert files == {}
    assert EF.aggregate_studies(videos)["ef"].tolist() == [40, 5]


def test_files_are_returned_separately_from_video_rows():
    clips = create_video_rows(clip=0, ef=[1.0, 2], files=[{"a.png": b"a"}, {"b.png": b"b"}])
    videos, files = EF.aggregate_videos(clips)
    assert list(videos) == ["id", "patient", "video", "ef"]
    assert files == {"a.png": b"a", "b.png": b"b"}


def test_study_dice_is_averaged_over_images_of_all_videos():
    task = create_segmentation_task("", CAVITY, create_image_metric("dice_lv", ""))
    videos = create_video_rows(dice_lv=[0.9, 0.6, np.nan], images=[4, 2, np.nan])
    (study,) = task.aggregate_studies(videos).itertuples()
    assert (study.dice_lv, study.images) == pytest.approx((0.8, 6))


def test_undeclared_columns_are_averaged_regardless_of_name():
    study = aggregate_study(
        Aggregation(), dice_lv=[0.9, 0.6], pixel_x=[1, 0], images=[4, 2], logit_x=[3, 1]
    )
    assert "x" not in study
    actual = study[["dice_lv", "pixel_x", "images", "logit_x"]].tolist()
    assert actual == pytest.approx([0.75, 0.5, 3, 2])


def test_distinct_strings_are_joined():
    study = aggregate_study(Aggregation(), reason=["blur", "", "crop", "blur", None])
    assert study["reason"] == "blur; crop"


def test_sum_skips_missing_values_and_is_nan_without_any():
    aggregation = Aggregation(sums=("beats", "missing", "absent"))
    study = aggregate_study(aggregation, beats=[2, np.nan, 3], missing=np.nan)
    assert study["beats"] == 5
    assert np.isnan(study["missing"])


def test_weighted_mean_excludes_weight_of_missing_value():
    aggregation = Aggregation(weighted_means={"distance": "count", "missing": "count"})
    study = aggregate_study(aggregation, distance=[2, 8, np.nan], missing=np.nan, count=[2, 1, 7])
    assert (study["distance"], study["count"]) == (4, 10)
    assert np.isnan(study["missing"])


def test_probabilities_are_softmax_of_mean_logits():
    aggregation = Aggregation(logits={"raw_x": "x", "raw_y": "y"})
    study = aggregate_study(aggregation, raw_x=[9.0, -1], raw_y=[0.0, 1], x=0.5, y=0.5)
    assert study[["x", "y"]].tolist() == pytest.approx(softmax([4, 0.5]))
