"""The `echo-lightning` command: argument parsing and messages only."""

import argparse
import gc
import logging
import sys
import warnings
from collections.abc import Callable, Sequence

from echo_lightning import __version__, workflows
from echo_lightning.errors import UserError
from echo_lightning.weights import find_weights_file
from echo_lightning.workflows import early_validation
from echo_lightning.workflows.experiments import find_sweep
from echo_lightning.workflows.run_state import read_run_state

LIGHTNING_COMMANDS = {
    "fit": "train, without testing or a report",
    "validate": "score --ckpt_path on the validation split",
    "test": "score --ckpt_path on the test split, also of another dataset",
    "predict": "write the predictions of --ckpt_path (needs no labels)",
}
OVERRIDES_HELP = """Any setting can be overridden: --model.lr 3e-4, --trainer.max_epochs 5,
--data camus, --data.root DIR. --print_config lists them all."""
# Library warnings that a command-line user cannot act on.
IGNORED_WARNINGS = (
    r".*does not have many workers",
    r".*Experiment logs directory .* exists and is not empty",
    r".*LeafSpec.* is deprecated",
    r".*Using `DistributedSampler` with the dataloaders",
    r"There is a wandb run already in progress",  # each fold logs to the command's one run
    r"Found \d+ module.* in eval mode",  # frozen backbones
    r"`torch.jit.script` is deprecated",  # torch-geometric calls it on import
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, and return its exit status."""
    parser = _create_parser()
    argv = list(sys.argv[1:] if argv is None else argv)
    options, flags = parser.parse_known_args(argv)
    if options.command in ("synth", "check", "compare"):  # they take no overrides
        parser.parse_args(argv)
    if getattr(options, "model", None):
        flags.insert(0, f"--model={options.model}")
    if options.command == "train":  # flags may come before the experiment
        argv.remove(options.experiment)
    try:
        _validate_arguments(options, argv[1:])
        run_workflow = _import_workflow(options.command)
        _suppress_library_warnings()
        match options.command:
            case "analyze":
                names = ("out", "view", "explain", "resume", "masks", "identifiers")
                keyword_arguments = {name: getattr(options, name) for name in names}
                run_workflow(options.checkpoint, *options.paths, **keyword_arguments, flags=flags)
            case "check":
                run_workflow(options.dataset, options.directory)
            case "compare":
                keyword_arguments = {
                    name: getattr(options, name)
                    for name in ("format", "by", "out", "plot")
                    if getattr(options, name) is not None
                }
                run_workflow(*options.runs, **keyword_arguments)
            case "export":
                run_workflow(options.checkpoint, out=options.out, flags=flags)
            case "resume":
                run_workflow(options.run, *flags)
            case "sweep":
                run_workflow(options.file, *flags, count=options.count, out=options.out)
            case "synth":
                run_workflow(options.dataset, options.directory, options.studies, options.seed)
                print(f"Wrote {options.studies:,} synthetic studies to {options.directory}")
            case "train":
                run_workflow(options.experiment, *argv[1:])
            case _:
                run_workflow(*argv[1:])
    except (UserError, OSError) as error:
        print(f"echo-lightning: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="echo-lightning",
        description="Measure scanner exports, and train and score published ultrasound models.",
        epilog="Start with: echo-lightning analyze apical-lv DIRECTORY --out results",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    train = commands.add_parser(
        "train", help="train, test and write a report", epilog=OVERRIDES_HELP, allow_abbrev=False
    )
    train.add_argument(
        "experiment",
        help="PAPER/NAME, such as gemtrans/demo; a YAML file; or a checkpoint to fine-tune",
    )
    train.add_argument("--out", metavar="DIR", help="parent of the run directory (default: runs)")
    train.add_argument("--no-test", action="store_true", help="score validation instead")
    train.add_argument("--init-from", metavar="CHECKPOINT", help="fine-tune another run's weights")
    train.add_argument(
        "--seeds", metavar="LIST", help="such as 0,1,2: train one run per seed, and compare them"
    )
    for name, summary in LIGHTNING_COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)

    resume = commands.add_parser("resume", help="resume an interrupted run in its directory")
    resume.add_argument("run", metavar="RUN")

    sweep = commands.add_parser(
        "sweep",
        help="run a W&B sweep file with no server",
        epilog=OVERRIDES_HELP,
        allow_abbrev=False,
    )
    sweep.add_argument("file", help="such as sweeps/ef.yaml")
    sweep.add_argument(
        "--count", type=int, metavar="N", help="total trial count (default: its run_cap)"
    )
    sweep.add_argument(
        "--out", metavar="DIR", help="output directory; an existing sweep is resumed"
    )

    analyze = commands.add_parser(
        "analyze",
        help="apply a model to your own files",
        epilog="It also takes --model.… settings, and --trainer.accelerator.",
        allow_abbrev=False,
    )
    analyze.add_argument(
        "checkpoint", help="apical-lv, or a file such as RUN/checkpoints/best.ckpt"
    )
    analyze.add_argument(
        "paths", nargs="+", metavar="PATH", help="files and directories, or a manifest"
    )
    analyze.add_argument(
        "--out", required=True, metavar="DIR", help="for the tables and the report"
    )
    analyze.add_argument("--model", metavar="CLASS", help="allow importing a custom model class")
    analyze.add_argument("--view", help="of all the files; by default, apical views are recognized")
    analyze.add_argument(
        "--no-pictures", dest="explain", action="store_false", help="omit figures and videos"
    )
    analyze.add_argument("--masks", metavar="DIR", help="measure the edited mask volumes in DIR")
    analyze.add_argument(
        "--identifiers",
        action="store_true",
        help="write identifiers.csv, which identifies patients",
    )
    analyze.add_argument(
        "--resume", action="store_true", help="keep the results in --out, and analyze the rest"
    )

    export = commands.add_parser(
        "export",
        help="write a model's network as ONNX",
        epilog="It also takes --model.… settings.",
        allow_abbrev=False,
    )
    export.add_argument("checkpoint", help="apical-lv, or a file such as RUN/checkpoints/best.ckpt")
    export.add_argument("--out", required=True, metavar="FILE", help="such as model.onnx")
    export.add_argument("--model", metavar="CLASS", help="allow importing a custom model class")

    check = commands.add_parser("check", help="decode an entire dataset and list its problems")
    check.add_argument("dataset", help="such as echonet-dynamic or manifest")
    check.add_argument("directory")

    compare = commands.add_parser("compare", help="compare the metrics of runs")
    compare.add_argument("runs", nargs="+", metavar="RUN", help="a scored run's directory")
    compare.add_argument(
        "--format", choices=("table", "csv", "markdown", "latex"), help="default: table"
    )
    compare.add_argument("--by", metavar="COLUMN", help="group by a column of predictions.csv")
    compare.add_argument("--out", metavar="FILE", help="write the table to this file")
    compare.add_argument(
        "--plot", metavar="FILE", help="plot the first metric against --data.labelled_fraction"
    )

    synth = commands.add_parser("synth", help="write phantoms in a dataset's format")
    synth.add_argument("dataset", help="such as echonet-dynamic or camus")
    synth.add_argument("directory", help="a new or empty directory")
    synth.add_argument("--studies", type=int, default=100, metavar="N", help="default: 100")
    synth.add_argument("--seed", type=int, default=0, metavar="S", help="default: 0")
    return parser


def _validate_arguments(options: argparse.Namespace, arguments: Sequence[str]) -> None:
    """Raise a `UserError` for a missing experiment, run or file, without importing torch."""
    match options.command:
        case "analyze" | "export":
            find_weights_file(options.checkpoint)
        case "resume":
            read_run_state(options.run)
        case "sweep":
            find_sweep(options.file)
        case "train":
            early_validation.validate_train_arguments(options.experiment, arguments)
        case command if command in LIGHTNING_COMMANDS:
            early_validation.validate_file_flags(arguments)


def _import_workflow(command: str) -> Callable[..., object]:
    """Import the function that implements `command`, with garbage collection suspended."""
    gc.disable()  # importing torch allocates millions of long-lived objects
    try:
        return getattr(workflows, command)
    finally:
        gc.freeze()
        gc.enable()


def _suppress_library_warnings() -> None:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for pattern in IGNORED_WARNINGS:
        warnings.filterwarnings("ignore", pattern)
