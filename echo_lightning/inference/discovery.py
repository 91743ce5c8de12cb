"""List the inputs of `analyze`: files, directories or a manifest. No image is decoded."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from echo_lightning.data.datasets.manifest import Manifest
from echo_lightning.data.findings import Findings
from echo_lightning.data.fingerprints import DETACHED_HEADER_SUFFIXES, get_fingerprint, hash_file
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.study import Study
from echo_lightning.data.tables import Table
from echo_lightning.errors import UserError, require
from echo_lightning.inference import grouping
from echo_lightning.inference.clips import OTHER_VIEW, UNKNOWN_VIEW, AnalysisInput, Clip

TABLE_SUFFIXES = (".csv", ".xlsx", ".tsv")
DRAFT_COLUMN = "view_confidence"  # marks a manifest whose rows are candidates, as in a directory
CLIP_ID_DIGIT_COUNT = 10


def is_manifest(paths: Sequence[Path], inputs: Inputs) -> bool:
    """Return whether `paths` is one table, or the directory of a multi-view model's manifest."""
    return len(paths) == 1 and (
        paths[0].suffix.lower() in TABLE_SUFFIXES
        or (inputs.combines_views and Manifest.holds(paths[0]))
    )


def is_draft_manifest(path: Path) -> bool:
    """Return whether `path` is a table like the one that `analyze` writes."""
    with suppress(UserError):  # the manifest's reader reports it
        return path.is_file() and DRAFT_COLUMN in Table(path, [DRAFT_COLUMN], Findings())
    return False


def list_file_inputs(
    paths: Sequence[Path], view: str, output_directory: Path, previous_names: Mapping[str, str]
) -> list[AnalysisInput]:
    """List each file as a separate input, with the pseudonym of its study.

    Args:
        paths: Files and directories.
        view: The view of every file, or `UNKNOWN_VIEW` to have it recognized.
        output_directory: The directory for results, which is excluded from the search.
        previous_names: The study names that an interrupted analysis gave, by file name.

    Raises:
        UserError: If a path does not exist.
    """
    clips = _assign_ids(
        [
            Clip(
                view,
                (path,),
                name=name,
                is_grouped_by_directory=not grouping.has_identifier(path),
                needs_recognition=view == UNKNOWN_VIEW,
            )
            for path, name in _iter_files(paths, output_directory.resolve())
        ]
    )
    study_names = grouping.assign_study_names(
        {clip.name: clip.files[0] for clip in clips}, previous_names
    )
    return [AnalysisInput(clip.id, study_names[clip.name], (clip,)) for clip in clips]


def list_manifest_inputs(path: Path, view: str, can_recognize: bool) -> list[AnalysisInput]:
    """List a manifest's studies without their labels, except ED and ES frames and spacing.

    Args:
        path: The manifest. Each clip of a draft manifest is a separate input.
        view: The view of rows that state none, or `UNKNOWN_VIEW` to have it recognized.
        can_recognize: Whether the orientation of a draft's clips is to be recognized.

    Raises:
        UserError: If the manifest is missing or invalid.
    """
    require(path.exists(), f"{path}: no such file")
    manifest = Manifest(root=str(path), view=view)
    findings = Findings()
    studies = manifest.list_studies(manifest.directory, findings)
    findings.raise_problems(str(path))
    is_draft = is_draft_manifest(path)

    recordings = [recording for study in studies for recording in study.recordings]
    files = [file for recording in recordings for file in recording.files]
    names = (
        _name_draft_files(files) if is_draft else _name_manifest_files(files, manifest.directory)
    )
    clips = _assign_ids(
        [
            Clip(
                OTHER_VIEW if recording.view.casefold() == OTHER_VIEW else recording.view,
                recording.files,
                ed=recording.ed,
                es=recording.es,
                spacing=recording.spacing,
                name="; ".join(names[file] for file in recording.files),
                needs_recognition=recording.view == UNKNOWN_VIEW or (is_draft and can_recognize),
            )
            for recording in recordings
        ]
    )
    clips_by_recording = dict(zip(recordings, clips, strict=True))
    items = []
    for study in studies:
        study_clips = tuple(clips_by_recording[recording] for recording in study.recordings)
        template = Study("", "", None, (), ef_method=study.ef_method)
        item = AnalysisInput(study.id, study.id, study_clips, template)
        if Path(study.id).is_absolute():
            item = item._replace(id=item.name, study_name=item.name)
        if is_draft:
            items += [item._replace(id=clip.id, clips=(clip,)) for clip in study_clips]
        else:
            items.append(item)
    return items


def hash_files(paths: Sequence[Path]) -> list[int]:
    """Return the content hash of each file, or an empty list if one is unreadable."""
    with suppress(OSError):  # analyzing the input reports the error in its result
        return [
            get_fingerprint(path).content
            if path.suffix.lower() in DETACHED_HEADER_SUFFIXES
            else hash_file(path)
            for path in paths
            if path.is_file()
        ]
    return []


def _assign_ids(clips: Sequence[Clip]) -> list[Clip]:
    """Derive each clip's id from its content, so that it is the same in any later analysis."""
    counts: Counter[str] = Counter()
    named_clips = []
    for clip in clips:
        digest = hashlib.sha256(repr(hash_files(clip.files)).encode()).hexdigest()
        clip_id = f"clip-{digest[:CLIP_ID_DIGIT_COUNT]}"
        counts[clip_id] += 1
        suffix = f"-copy{counts[clip_id]}" if counts[clip_id] > 1 else ""
        named_clips.append(replace(clip, id=clip_id + suffix))
    return named_clips


def _iter_files(paths: Sequence[Path], output_directory: Path) -> Iterator[tuple[Path, str]]:
    """Yield each file once, in order, with its display name. Skip hidden files and the output."""
    visited_paths = set()
    short_paths = _shorten_paths(paths)
    for root in paths:
        require(root.exists(), f"{root}: no such file or directory")
        prefix = Path() if len(paths) == 1 and root.is_dir() else short_paths[root]
        may_contain_output = not root.resolve().is_relative_to(output_directory)
        file_paths = _walk_directory(root, set()) if root.is_dir() else [root]
        for path in file_paths:
            relative_path = path.relative_to(root)
            resolved_path = path.resolve()
            is_output = may_contain_output and resolved_path.is_relative_to(output_directory)
            if not (is_output or resolved_path in visited_paths):
                visited_paths.add(resolved_path)
                yield path, (prefix / relative_path).as_posix()


def _walk_directory(directory: Path, visited_paths: set[Path]) -> Iterator[Path]:
    """Yield files recursively in sorted order, following each directory symlink at most once.

    Hidden entries are skipped. An unreadable directory is yielded itself, so that it gets a row.
    """
    visited_paths.add(directory.resolve())
    if not os.access(directory, os.R_OK | os.X_OK):
        yield directory
        return
    for path in sorted(directory.glob("[!.]*")):
        if not path.is_dir():
            yield path
        elif path.resolve() not in visited_paths:
            yield from _walk_directory(path, visited_paths)


def _shorten_paths(paths: Sequence[Path]) -> dict[Path, Path]:
    """Map each absolute path to its last parts, using the fewest that keep all paths distinct.

    Relative paths map to themselves.
    """
    short_paths: dict[Path, Path] = {}
    max_part_count = max((len(path.parts) for path in paths), default=0)
    for part_count in range(1, max_part_count + 2):
        short_paths = {
            path: Path(*path.parts[1:][-part_count:]) if path.is_absolute() else path
            for path in paths
        }
        if len(set(short_paths.values())) == len(short_paths):
            break
    return short_paths


def _name_draft_files(paths: Sequence[Path]) -> dict[Path, str]:
    """Name files within their common directory, whose own path may identify a user or patient."""
    absolute_paths = {path: path.parent.resolve() / path.name for path in paths}
    directory = os.path.commonpath([path.parent for path in absolute_paths.values()] or [Path()])
    return {path: file.relative_to(directory).as_posix() for path, file in absolute_paths.items()}


def _name_manifest_files(paths: Sequence[Path], directory: Path) -> dict[Path, str]:
    """Return the display name of each file of a manifest in `directory`."""
    relative_paths = {
        path: path.relative_to(directory) if path.is_relative_to(directory) else path
        for path in paths
    }
    short_paths = _shorten_paths(list(relative_paths.values()))
    return {path: short_paths[relative].as_posix() for path, relative in relative_paths.items()}
