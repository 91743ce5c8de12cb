"""`echo-lightning analyze`: apply a trained model to a user's files."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from echo_lightning.console import print_rank_zero, track_progress
from echo_lightning.errors import require
from echo_lightning.evaluation import conformal
from echo_lightning.inference import discovery, grouping, mask_files, pairing
from echo_lightning.inference.clips import UNKNOWN_VIEW, AnalysisInput
from echo_lightning.inference.pipeline import AnalysisOptions, analyze_input
from echo_lightning.inference.report import AnalysisReport
from echo_lightning.inference.view_recognition import RECOGNIZED_VIEWS, can_recognize_views
from echo_lightning.inference.writer import AnalysisWriter, write_table
from echo_lightning.training.callbacks.cuda_flags import disable_convolution_tf32
from echo_lightning.training.module import EchoModule
from echo_lightning.training.ventricle.module import VentricleModule
from echo_lightning.weights import APICAL_LV_LICENSE
from echo_lightning.workflows.config import parse_config
from echo_lightning.workflows.trainer import create_trainer

SUPPORTED_FLAG_PREFIXES = ("--model.", "--model=", "--trainer.accelerator")


def analyze(
    checkpoint: str | Path,
    *paths: str | Path,
    out: str | Path,
    view: str | None = None,
    explain: bool = True,
    resume: bool = False,
    masks: str | Path | None = None,
    identifiers: bool = False,
    flags: Sequence[object] = (),
) -> Path:
    """Apply a checkpoint to files, and write `results.csv`, `studies.csv` and `report.html`.

    Args:
        checkpoint: `apical-lv`, or a run's `best.ckpt`.
        paths: Files and directories, or one manifest.
        out: The output directory.
        view: The view of the files. By default it is recognized if the model is apical, and is
            otherwise A4C or the model's first.
        explain: Draw figures and videos for the report.
        resume: Keep the results in `out`, and analyze only the remaining inputs.
        masks: A directory of edited mask volumes, which are measured in place of the model's.
        identifiers: Write `identifiers.csv`, which maps study names to DICOM identifiers.
        flags: Overrides, such as `--model.ef_method=shared-height`.

    Returns:
        The output directory.
    """
    for flag in map(str, flags):
        is_value = not flag.startswith("-")
        is_supported = flag == "--model" or flag.startswith(SUPPORTED_FLAG_PREFIXES)
        require(is_value or is_supported, f"analyze does not take {flag}; see its --help")
    config = parse_config("analyze", ["--ckpt_path", checkpoint, *flags])
    model = config.restore_model()
    model.to(create_trainer(config, devices=1).strategy.root_device)
    return analyze_with(
        model,
        *paths,
        out=out,
        view=view,
        explain=explain,
        resume=resume,
        masks=masks,
        identifiers=identifiers,
    )


def load_model(checkpoint: str | Path, *flags: object) -> EchoModule:
    """Return the model of `apical-lv` or of a checkpoint file, in eval mode on the CPU."""
    return parse_config("analyze", ["--ckpt_path", checkpoint, *flags]).restore_model().eval()


@disable_convolution_tf32()
def analyze_with(
    model: EchoModule,
    *paths: str | Path,
    out: str | Path,
    view: str | None = None,
    explain: bool = True,
    resume: bool = False,
    masks: str | Path | None = None,
    identifiers: bool = False,
) -> Path:
    """Apply an already loaded model to files. See `analyze` for the arguments."""
    output_directory = Path(out).expanduser()
    input_paths = [Path(path).expanduser() for path in paths]
    view = _resolve_view(model, view)
    is_manifest = discovery.is_manifest(input_paths, model.inputs)
    mask_directory = Path(masks).expanduser() if masks else None
    writer = _create_writer(model, output_directory, view, mask_directory, is_manifest, resume)

    items = _list_inputs(model, input_paths, view, writer)
    require(items, f"there are no files in {' or '.join(map(str, paths))}")
    mask_paths = {}
    if mask_directory:
        clip_ids = {clip.id for item in items for clip in item.clips}
        mask_paths = mask_files.find_mask_files(mask_directory, clip_ids)
    options = AnalysisOptions(output_directory, explain, mask_paths)
    pending_items = _list_pending_inputs(items, writer)
    if identifiers:
        study_paths = [(item.study_name, path) for item in items for path in item.paths]
        table = grouping.create_identifier_table(study_paths)
        write_table(table, output_directory / "identifiers.csv")

    model.eval()
    is_complete = False
    writer.start_analysis()
    try:
        for item in track_progress(pending_items, "Analyzing", len(pending_items)):
            writer.add_result(item, analyze_input(model, item, options))
        is_complete = True
    finally:
        writer.finish_analysis(is_complete)

    note = " (synthetic model)" if model.metadata.synthetic else ""
    print_rank_zero(f"Files: {_format_counts(writer.count_statuses())}{note}")
    if writer.studies:
        counts = Counter(study.row["status"] for study in writer.studies)
        print_rank_zero(f"Studies: {_format_counts(counts)}")
    print_rank_zero(f"Report: {writer.report.path}")
    return output_directory


def _resolve_view(model: EchoModule, view: str | None) -> str:
    """Return the view of files for which no manifest states one."""
    views = model.inputs.views
    if not view and can_recognize_views(model.inputs):
        return UNKNOWN_VIEW
    view = view.upper() if view else "A4C" if "A4C" in views else views[0]
    require(view in views, f"--view {view} is not one of the model's: {', '.join(views)}")
    return view


def _create_writer(
    model: EchoModule,
    output_directory: Path,
    view: str,
    mask_directory: Path | None,
    is_manifest: bool,
    resume: bool,
) -> AnalysisWriter:
    """Validate the output directory and `--masks`, and return a writer that has not started."""
    if mask_directory:
        require(
            isinstance(model, VentricleModule),
            f"--masks needs a model that segments the ventricle, got {model.name}",
        )
        require(
            not mask_directory.resolve().is_relative_to(output_directory.resolve()),
            f"--masks {mask_directory} is inside --out, so its files would be replaced; set --out "
            "to a new directory",
        )
    description = model.describe_model()
    if model.metadata.license:
        description["License"] = model.metadata.license
    elif view == UNKNOWN_VIEW and not is_manifest:
        description["View recognition"] = f"By the bundled apical-lv: {APICAL_LV_LICENSE}"
    variables = {"model_description": description, "synthetic": model.metadata.synthetic}
    has_studies = conformal.COVERAGE in model.task.metrics and any(
        name in RECOGNIZED_VIEWS for name in model.inputs.views
    )
    return AnalysisWriter(
        AnalysisReport(output_directory, variables, model.task.summary_columns),
        settings={
            "model or --model setting": _hash_model(model),
            "--view": view,
            "--masks": mask_directory and _hash_directory(mask_directory),
        },
        ef_margins=model.metadata.ef_margins if has_studies else None,
        writes_draft=view == UNKNOWN_VIEW and not is_manifest,
        resume=resume,
    )


def _list_inputs(
    model: EchoModule, paths: Sequence[Path], view: str, writer: AnalysisWriter
) -> list[AnalysisInput]:
    """List the inputs, with the views of each study paired if the model combines them."""
    inputs = model.inputs
    if discovery.is_manifest(paths, inputs):
        items = discovery.list_manifest_inputs(paths[0], view, can_recognize_views(inputs))
        if not discovery.is_draft_manifest(paths[0]):
            return items
    else:
        require(
            view == UNKNOWN_VIEW or not inputs.combines_views,
            f"this model requires a study's {' and '.join(inputs.views)} videos together; list "
            "them in a manifest, with path, study and view columns, and analyze that table",
        )
        previous_names = {
            clip["name"]: entry["row"]["study"]
            for entry in writer.entries.values()
            if entry["row"]["status"] != "skipped"
            for clip in entry["clips"]
        }
        items = discovery.list_file_inputs(paths, view, writer.directory, previous_names)
    if not inputs.combines_views:
        return items
    return pairing.pair_views(track_progress(items, "Recognizing views", len(items)), inputs)


def _list_pending_inputs(
    items: Sequence[AnalysisInput], writer: AnalysisWriter
) -> list[AnalysisInput]:
    """Return the inputs that have no result yet.

    A skipped input is retried, because the cause may be transient, such as a lack of memory.

    Raises:
        UserError: If the input of any other result has been changed or removed since.
    """
    items_by_name = {item.name: item for item in items}
    for name, entry in writer.entries.items():
        if entry["row"]["status"] == "skipped":
            continue
        item = items_by_name.pop(name, None)
        suffix = f"since its result in {writer.directory}; set --out to a new directory"
        require(item, f"{name} has been removed from the inputs {suffix}")
        assert item
        require(
            entry["hashes"] == discovery.hash_files(item.paths)
            and entry["statement"] == item.describe_statement(),
            f"{name} has changed {suffix}",
        )
    return list(items_by_name.values())


def _format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {status}" for status, count in sorted(counts.items()))


def _hash_directory(directory: Path) -> str:
    """Return a digest of the content of the files under `directory`."""
    hashes = discovery.hash_files(sorted(directory.rglob("*")))
    return hashlib.sha256(repr(hashes).encode()).hexdigest()


def _hash_model(model: EchoModule) -> str:
    """Return the SHA-256 digest of the model's hyperparameters and tensors."""
    digest = hashlib.sha256(repr(sorted(model.hparams.items())).encode())
    for tensor in filter(torch.is_tensor, model.state_dict().values()):
        digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
