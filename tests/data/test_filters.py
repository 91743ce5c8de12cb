"""The `--data.only` and `--data.exclude` filters."""

import pandas as pd
import pytest

from echo_lightning.data.filters import RecordingFilter
from echo_lightning.errors import UserError


def get_study_ids(datamodule):
    return {study.id for studies in datamodule.studies.values() for study in studies}


def test_recording_filter_uses_video_headers_and_inclusive_bounds(prepare_datamodule, phantoms):
    root = phantoms["echonet-dynamic"]
    frame_counts = pd.read_csv(root / "FileList.csv", index_col=0).NumberOfFrames
    min_frames = frame_counts.nsmallest(2).iloc[-1]
    max_frames = frame_counts.nlargest(2).iloc[-1]
    recording_filter = RecordingFilter(
        size=112, fps=50, min_frames=min_frames, max_frames=max_frames
    )
    datamodule = prepare_datamodule("echonet-dynamic", root, only=recording_filter)
    expected_ids = set(frame_counts.index[frame_counts.between(min_frames, max_frames)])
    assert get_study_ids(datamodule) == expected_ids

    for recording_filter in (RecordingFilter(size=224), RecordingFilter(fps=25)):
        with pytest.raises(UserError, match="leaves the train split empty"):
            prepare_datamodule("echonet-dynamic", root, only=recording_filter)


def test_exclusion_file_tolerates_formatting_and_rejects_unknown_id(
    prepare_datamodule, phantoms, tmp_path
):
    root = phantoms["echonet-dynamic"]
    path = tmp_path / "disputed.csv"
    first_id, second_id, *remaining_ids = pd.read_csv(root / "FileList.csv").FileName
    path.write_text(
        f'FileName;Why\r\n\r\n"{first_id}.avi";poor\r\n {second_id.lower()} \r\n', "utf-8-sig"
    )
    datamodule = prepare_datamodule("echonet-dynamic", root, exclude=str(path))
    assert get_study_ids(datamodule) == set(remaining_ids)

    path.write_text(f"{first_id}\n0XTYPO\n")
    with pytest.raises(UserError, match="no study is called '0XTYPO'"):
        prepare_datamodule("echonet-dynamic", root, exclude=str(path))
