import numpy as np
import pandas as pd
import pytest

from echo_lightning.papers.mi import metrics


def test_wall_pixel_metrics_match_confusion_counts():
    target = np.arange(10) < 4
    prediction = np.isin(np.arange(10), [1, 2, 3, 4, 5])
    actual = list(metrics._compute_pixel_metrics(prediction, target).values())
    assert actual == pytest.approx([2 / 3, 3 / 4, 4 / 6, 3 / 5, 7 / 10])


def test_segment_metrics_compare_model_and_baseline_with_labels():
    row = metrics.compute_segment_metrics(
        (1, 2),
        least_mobile_segment=2,
        predicted_segments=(2, 3),
        infarct_frequencies=[0, 0, 0, 0, 0, 0.6],
    )
    assert row["segment_accuracy"] == pytest.approx(4 / 6)
    assert row["segment_accuracy_baseline"] == pytest.approx(0.5)
    assert (row["least_mobile_right"], row["least_mobile_right_baseline"]) == (1, 0)


@pytest.mark.parametrize(
    ("column", "count_column"),
    [
        ("dice_myo", "images"),
        ("pixel_precision_baseline", "images"),
        ("hd_myo", "images"),
        ("invalid_mask_fraction", "images"),
        ("dice_lv_ed", "images_ed"),
        ("assd_la_es_baseline", "images_es"),
    ],
)
def test_segmentation_tasks_weight_videos_by_image_count(column, count_column):
    videos = pd.DataFrame(
        {"id": "a", "patient": "a", "video": [0, 1], column: [0.9, 0.6], count_column: [4, 2]}
    )
    study = metrics.INFARCT_TASK.aggregate_studies(videos).iloc[0]
    assert [study[column], study[count_column]] == pytest.approx([0.8, 6])
