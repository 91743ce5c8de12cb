"""Validation of a dataset's labels, splits and files, before a model reads any of them."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from echo_lightning import media
from echo_lightning.console import track_progress
from echo_lightning.data.annotation_validation import find_annotation_problems
from echo_lightning.data.findings import Findings
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.study import SPLITS, STRUCTURES, Recording, Split, Study
from echo_lightning.errors import UserError

MAX_THREADS = 8


def find_label_problems(studies: Sequence[Study]) -> Iterator[str]:
    """Yield a problem for each EF label outside (1, 100] percent.

    An EF of at most 1% is physiologically impossible, so such a value must be a fraction. A
    dataset that has only fractions gives a single problem.
    """
    ef_labels = [(study.id, study.ef) for study in studies if study.ef is not None]
    if len(ef_labels) > 1 and all(0 <= ef <= 1 for _, ef in ef_labels):
        yield "every EF lies between 0 and 1; give EF in percent, such as 55 for 0.55"
        return
    for study_id, ef in ef_labels:
        if not 1 < ef <= 100:
            yield f"study {study_id}: EF is {ef:g}; it must be a percentage above 1 and at most 100"


def find_split_problems(studies: Sequence[Study]) -> Iterator[str]:
    """Yield a problem for each duplicate study, unknown split and patient in several splits."""
    for study_id, count in Counter(study.id for study in studies).items():
        if count > 1:
            yield f"study {study_id} is listed {count} times; keep one entry"

    splits_by_patient = defaultdict(set)
    for study in studies:
        if study.split in SPLITS:
            splits_by_patient[study.patient].add(study.split)
        elif study.split:
            yield f"study {study.id} is in the split {study.split!r}; use {', '.join(SPLITS)}"
    for patient, splits in splits_by_patient.items():
        if len(splits) > 1:
            yield f"patient {patient} is in {' and '.join(sorted(splits))}; keep each in one split"


def select_usable_studies(
    studies: Sequence[Study],
    inputs: Inputs,
    splits: Collection[Split],
    require_labels: bool,
    findings: Findings,
) -> list[Study]:
    """Select the studies and recordings that a model accepts.

    Args:
        studies: The candidate studies. No file is opened.
        inputs: The views, frame sampling and labels that the model requires.
        splits: The splits that will be used.
        require_labels: Whether each of `splits` must be non-empty and have `inputs.labels`. False
            for prediction, which may request every split and needs only one study in total.
        findings: Receives a problem for each unmet requirement, and notes on what was dropped.

    Returns:
        The studies that have an accepted recording, without their other recordings.
    """
    available_views = {recording.view for study in studies for recording in study.recordings}
    for view in inputs.views:
        if studies and view not in available_views:
            # A segmentation model treats each view separately, so it can train on any of them.
            if ("train" in splits and inputs.combines_views) or available_views.isdisjoint(
                inputs.views
            ):
                hint = f"choose --model.views from [{','.join(sorted(available_views))}]"
                findings.problems.append(f"no study has the {view} view; {hint}")
                return []
            findings.notes.append(f"No study has the {view} view, which the model expects")

    selected_studies = _select_recordings(studies, inputs, findings)
    for split in splits:
        split_studies = [study for study in selected_studies if study.split == split]
        if not (split_studies if require_labels else selected_studies):
            findings.problems.append(
                f"the {split} split has no study with an {_describe_required_video(inputs)}"
            )
        if require_labels:
            for label in inputs.labels:
                _check_label_coverage(split_studies, split, label, inputs, findings)
    if require_labels and inputs.partial_labels:  # an unlabeled study cannot be scored
        return [
            study
            for study in selected_studies
            if study.split == "train" or inputs.is_labeled(study)
        ]
    return selected_studies


def inspect_files(
    studies: Sequence[Study], findings: Findings, decode: bool = False
) -> list[Study]:
    """Read every file's header in parallel, and validate the annotations against it.

    Args:
        studies: The studies whose files to open.
        findings: Receives a problem for each unreadable file and each invalid annotation.
        decode: Also decode every frame, which detects corruption that the header does not show.

    Returns:
        The studies with their recordings' headers set. A recording without a valid header is
        dropped.
    """
    with ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1)) as executor:
        pending_results = executor.map(partial(_inspect_study, decode=decode), studies)
        results = list(track_progress(pending_results, "Checking files", len(studies)))
    findings.problems += [problem for _, problems in results for problem in problems]
    return [study for study, _ in results]


def _describe_required_video(inputs: Inputs) -> str:
    """Return a phrase for messages, such as "A2C or A4C video"."""
    description = f"{' or '.join(inputs.views)} video"
    if inputs.frame_sampler.requires_phases:
        description += " with ED and ES labels"
    return description


def _select_recordings(studies: Sequence[Study], inputs: Inputs, findings: Findings) -> list[Study]:
    """Drop the recordings that `inputs` does not accept, and the studies that have none left."""
    selected_studies = []
    dropped_ids = []
    unused_view_counts: Counter[str] = Counter()
    for study in studies:
        recordings = tuple(filter(inputs.is_valid_recording, study.recordings))
        if not recordings:
            dropped_ids.append(study.id)
            continue
        selected_studies.append(replace(study, recordings=recordings))
        for recording in study.recordings:
            if recording.view not in inputs.views:
                unused_view_counts[recording.view] += 1

    findings.add_note(dropped_ids, f"Studies with no {_describe_required_video(inputs)}, left out")
    if unused_view_counts:
        counts = ", ".join(f"{count:,} {view}" for view, count in unused_view_counts.most_common())
        findings.notes.append(f"Videos of views that the model does not use: {counts}")
    return selected_studies


def _check_label_coverage(
    studies: Sequence[Study], split: Split, label: str, inputs: Inputs, findings: Findings
) -> None:
    """Report the `studies` of one split that lack `label`.

    Few datasets have masks for every study, so missing masks are a problem only if the split has
    none at all. So it is for any label with `inputs.partial_labels`, where a split that is only
    scored needs just one of the labels.
    """
    unlabeled_ids = [study.id for study in studies if not study.has_label(label)]
    is_mask = label in STRUCTURES
    are_all_unlabeled = bool(studies) and len(unlabeled_ids) == len(studies)
    is_optional = inputs.partial_labels
    can_omit_label = is_optional and split != "train" and any(map(inputs.is_labeled, studies))
    if are_all_unlabeled and not can_omit_label and (is_mask or is_optional or len(studies) > 1):
        label_type = "masks" if is_mask else "labels"
        hint = "; --model.target reconstruction pretrains without any" if is_optional else ""
        findings.problems.append(
            f"the {split} split has no {label} {label_type}, which the model needs{hint}"
        )
    elif is_mask:
        findings.add_note(unlabeled_ids, f"Studies without masks in the {split} split")
    elif is_optional:
        findings.add_note(unlabeled_ids, f"Studies without {label} in the {split} split")
    else:
        findings.problems += [
            f"study {study_id} has no {label} label; add it or remove the study"
            for study_id in unlabeled_ids
        ]


def _inspect_study(study: Study, decode: bool) -> tuple[Study, list[str]]:
    """Return the study with its headers set, and the problems with its files and annotations."""
    recordings = []
    problems: list[str] = []
    for recording in study.recordings:
        header = _read_header(recording, problems)
        if header is None:
            continue
        cycle = recording.cycle
        is_cycle_in_range = not cycle or cycle.stop <= header.frame_count
        if cycle and recording.files and not is_cycle_in_range:
            problems.append(
                f"{recording.files[0]}: its cycle ends at frame {cycle.stop}, but it has "
                f"{header.frame_count} frames; correct the cycle"
            )
        inspected_recording = recording.attach_header(header)
        recordings.append(inspected_recording)
        annotation_problems = list(find_annotation_problems(inspected_recording))
        problems += annotation_problems
        if decode and is_cycle_in_range and not annotation_problems:
            problems += _find_decoding_problems(inspected_recording)
    return replace(study, recordings=tuple(recordings)), problems


def _read_header(recording: Recording, problems: list[str]) -> media.Header | None:
    """Return one header for all the recording's files, with their total frame count.

    If a file is unreadable or the files differ in size, append to `problems` and return None.
    """
    headers = []
    for path in recording.source_paths:
        try:
            headers.append(media.read_header(path))
        except UserError as error:
            problems.append(str(error))
    if len(headers) < len(recording.source_paths):
        return None
    if len({(header.frame_count, header.shape) for header in headers}) > 1:
        problems.append(f"{' and '.join(map(str, recording.files))} differ in size")
        return None
    return replace(headers[0], frame_count=sum(header.frame_count for header in headers))


def _find_decoding_problems(recording: Recording) -> Iterator[str]:
    """Decode every frame without storing it, and yield the error if decoding fails."""
    try:
        for _ in recording.iter_frames(range(recording.header.frame_count)):
            pass
    except UserError as error:
        yield str(error)
