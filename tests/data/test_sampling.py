import math
from dataclasses import asdict, fields, replace
from typing import get_args

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from echo_lightning.data.frame_samplers import FRAME_SAMPLERS, Sampling
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.study import Recording
from echo_lightning.errors import UserError
from echo_lightning.media import Header

GEMTRANS_SAMPLER = Inputs(("A4C",), 224, frames=32, stride=2).frame_sampler


def create_recording(length):
    return Recording("A4C", (), header=Header(length, 112, 112))


def list_evaluation_starts(sampler, length):
    recording = create_recording(length)
    clip_indices = range(sampler.count_clips(recording))
    return [sampler.get_evaluation_start(recording, clip_index) for clip_index in clip_indices]


@pytest.mark.parametrize(
    ("length", "expected"),
    [(2, [0]), (64, [0]), (65, [0, 1]), (150, [0, 64, 86]), (2000, [*range(0, 960, 64), 1936])],
)
def test_evaluation_starts_follow_gemtrans_protocol(length, expected):
    assert list_evaluation_starts(GEMTRANS_SAMPLER, length) == expected


def test_shorter_view_repeats_last_clip():
    assert GEMTRANS_SAMPLER.get_evaluation_start(create_recording(100), clip_index=5) == 36


@given(length=st.integers(1, 300), frames=st.integers(1, 32), stride=st.integers(1, 4))
def test_clips_are_in_range_and_cover_every_frame(length, frames, stride):
    sampler = Inputs(("A4C",), 32, frames, stride, max_clips=300).frame_sampler
    recording = create_recording(length)
    starts = list_evaluation_starts(sampler, length)
    clips = [sampler.select_frames(recording, start) for start in starts]
    assert all(len(clip) == min(frames, math.ceil(length / stride)) for clip in clips)
    assert all(clip.min() >= 0 and clip.max() < length for clip in clips)
    for frame_index in range(length):
        assert any(sampler.locate_frame(clip, frame_index) >= 0 for clip in clips)


def test_training_starts_include_first_and_last_offset():
    rng = np.random.default_rng(0)
    recording = create_recording(67)
    starts = {GEMTRANS_SAMPLER.sample_training_start(recording, rng) for _ in range(100)}
    assert starts == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("frame_index", "expected"), [(9, -1), (10, 0), (13, 1), (73, 31), (74, -1)]
)
def test_locate_frame_returns_nearest_selected_frame(frame_index, expected):
    clip = GEMTRANS_SAMPLER.select_frames(create_recording(200), 10)
    assert GEMTRANS_SAMPLER.locate_frame(clip, frame_index) == expected


@pytest.mark.parametrize(("length", "expected"), [(3, [0, 1, 2]), (10, [0, 3, 6, 9])])
def test_uniform_sampler_includes_endpoints_without_duplicates(length, expected):
    sampler = Inputs(("A4C",), 32, 4, sampling="whole").frame_sampler
    assert sampler.select_frames(create_recording(length), 0).tolist() == expected


@pytest.mark.parametrize(
    ("caliper_frames", "ed", "expected"),
    [((9, 4), 9, 9), ((9, 4), 2, 4), ((9, 4), None, 4), ((), 2, 2), ((), None, 0)],
)
def test_caliper_sampler_prefers_ed_frame(caliper_frames, ed, expected):
    recording = replace(create_recording(10), ed=ed, calipers=dict.fromkeys(caliper_frames))
    sampler = Inputs(("PLAX",), 32, 1, sampling="marked").frame_sampler
    assert sampler.get_evaluation_start(recording, 0) == expected


def test_every_sampling_mode_has_frame_sampler():
    assert tuple(FRAME_SAMPLERS) == get_args(Sampling)


def test_frame_sampler_follows_replaced_fields_and_is_not_serialized():
    inputs = Inputs(("A4C",), 32, 8)
    assert replace(inputs, frames=4).frame_sampler.frame_count == 4
    assert list(asdict(inputs)) == [field.name for field in fields(Inputs)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"views": ("A4C", "a4c")}, r"each view once.*got \[A4C,A4C\]"),
        ({"size": 0}, "size must be at least 1, got 0"),
        ({"sampling": "random"}, "sampling must be one of clips, .* got 'random'"),
        ({"sampling": "phases"}, "set --model.frames 2, got 8"),
        ({"sampling": "whole", "stride": 3}, "whole needs --model.stride 1, got 3"),
    ],
)
def test_inputs_reject_invalid_values(options, message):
    with pytest.raises(UserError, match=message):
        Inputs(**{"views": ("A4C",), "size": 32, "frames": 8} | options)
