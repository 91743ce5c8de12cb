import pandas as pd
import pytest

from echo_lightning.papers.graphecv import metrics


@pytest.mark.parametrize("column", ["dice_lv", "dice_lv_oracle", "dice_lv_baseline"])
def test_segmentation_tasks_weight_videos_by_image_count(column):
    videos = pd.DataFrame(
        {"id": "a", "patient": "a", "video": [0, 1], column: [0.9, 0.6], "images": [4, 2]}
    )
    study = metrics.CAVITY_AND_EF.aggregate_studies(videos).iloc[0]
    assert [study[column], study["images"]] == pytest.approx([0.8, 6])
