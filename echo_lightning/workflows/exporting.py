"""`echo-lightning export`: write a checkpoint's network as an ONNX file."""

from collections.abc import Sequence
from pathlib import Path

from echo_lightning.console import print_rank_zero
from echo_lightning.errors import require
from echo_lightning.training.onnx_export import require_onnx_packages
from echo_lightning.workflows.config import parse_config


def export(checkpoint: str | Path, *, out: str | Path, flags: Sequence[object] = ()) -> Path:
    """Export a checkpoint's network, verify it with onnxruntime, and print the external stages.

    Args:
        checkpoint: A run's `best.ckpt`.
        out: The `.onnx` file. An existing one is replaced only if the export succeeds.
        flags: Overrides, such as `--model.use_graph=never`, or `--model` with a custom class.

    Returns:
        The path of the file.
    """
    require_onnx_packages()
    for flag in map(str, flags):
        is_supported = not flag.startswith("--") or flag.partition("=")[0] == "--model"
        require(
            is_supported or flag.startswith("--model."),
            f"export does not take {flag}; see its --help",
        )
    path = Path(out).expanduser()
    require(
        path.suffix.lower() == ".onnx" and not path.is_dir(),
        f"--out must be a file whose name ends in .onnx, got {out}",
    )
    model = parse_config("export", ["--ckpt_path", checkpoint, *flags]).restore_model()
    model.to_onnx(path)
    note = " (synthetic model)" if model.metadata.synthetic else ""
    print_rank_zero(f"ONNX file{note}: {path}")
    return path
