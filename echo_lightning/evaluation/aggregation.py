"""Aggregation of prediction rows from clips to videos, and from videos to studies."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import pandas as pd
from pandas.api.types import is_numeric_dtype
from scipy.special import expit, softmax

from echo_lightning.evaluation.prediction_rows import list_subgroup_columns

FILES_COLUMN = "files"
STUDY_KEYS = ["id", "patient"]
VIDEO_KEYS = [*STUDY_KEYS, "video"]
CLIP_KEYS = ["id", "video", "clip"]


@dataclass(frozen=True)
class Aggregation:
    """How each prediction column is reduced over a group of rows.

    By default a numeric column is averaged, and the distinct values of a text column are joined
    with semicolons. Missing values are skipped, and so are declared columns that the rows lack.

    Attributes:
        sums: Columns that are summed.
        weighted_means: Maps a column to the column of its weights. The weights are summed, so
            aggregating in two stages equals aggregating in one.
        logits: Maps each logit column to the probability column that is derived from it after
            the logits are averaged: by sigmoid for one column, by softmax over several.
    """

    sums: tuple[str, ...] = ()
    weighted_means: Mapping[str, str] = field(default_factory=dict, hash=False)
    logits: Mapping[str, str] = field(default_factory=dict, hash=False)

    def reduce_clips(self, clips: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, bytes]]:
        """Return one row per video, and the merged contents of the `files` column.

        A clip that a distributed sampler repeated as padding is counted once.
        """
        files: dict[str, bytes] = {}
        for clip_files in clips.get(FILES_COLUMN, ()):
            files.update(clip_files)
        clips = clips.drop_duplicates(CLIP_KEYS).sort_values(CLIP_KEYS)
        clips = clips.drop(columns=["clip", FILES_COLUMN], errors="ignore")
        return self._reduce_groups(clips, VIDEO_KEYS), files

    def reduce_videos(self, videos: pd.DataFrame) -> pd.DataFrame:
        """Return one row per study. The number of clips in a video does not affect its weight."""
        return self._reduce_groups(videos.drop(columns="video"), STUDY_KEYS)

    def _reduce_groups(self, rows: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
        """Return one row for each distinct value of `keys`, with the column order preserved."""
        rows = rows.reset_index(drop=True)
        groups = rows.groupby(keys)
        columns = [column for column in rows if column not in keys]
        numeric_columns = [column for column in columns if is_numeric_dtype(rows[column])]
        reduced = dict(groups[numeric_columns].mean().items())
        # Metadata is constant within a study, and "first" is much faster than joining.
        reduced |= groups[list_subgroup_columns(rows)].first().items()
        for column in set(columns) - reduced.keys():
            reduced[column] = groups[column].agg(_join_distinct_strings)

        for column in {*self.sums, *self.weighted_means.values()} & set(rows):
            reduced[column] = groups[column].sum(min_count=1)

        weight_columns = {
            column: weight_column
            for column, weight_column in self.weighted_means.items()
            if column in rows and weight_column in rows
        }
        if weight_columns:  # all at once: a segmentation task has about 80 of them
            values = rows[list(weight_columns)].astype(float)
            weights = rows[list(weight_columns.values())].set_axis(values.columns, axis=1)
            weights = weights.astype(float).where(values.notna())
            group_keys = [rows[key] for key in keys]
            sums = (values * weights).groupby(group_keys).sum()
            reduced |= (sums / weights.groupby(group_keys).sum()).items()

        table = pd.DataFrame({column: reduced[column] for column in columns}, groups.size().index)
        return self._add_probabilities(table.reset_index())

    def _add_probabilities(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return `rows` with the probability columns computed from the logit columns."""
        if not self.logits or not set(self.logits) <= set(rows):
            return rows
        logits = rows[list(self.logits)].to_numpy(float)
        probabilities = softmax(logits, axis=1) if len(self.logits) > 1 else expit(logits)
        return rows.assign(**dict(zip(self.logits.values(), probabilities.T, strict=True)))


def _join_distinct_strings(strings: pd.Series) -> str:
    """Join the distinct non-empty values with semicolons, in order of first occurrence."""
    return "; ".join(dict.fromkeys(filter(None, strings.dropna())))
