import gc
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

from echo_lightning import workflows
from echo_lightning.data import datasets
from echo_lightning.data.findings import Findings
from echo_lightning.data.sampling import Inputs
from echo_lightning.evaluation.pictures import Picture
from echo_lightning.workflows import artifacts, experiments
from echo_lightning.workflows.config import parse_config

settings.register_profile("quick", max_examples=30, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

# Flags that make any experiment train in about a second, without a download.
COMMON_TINY_FLAGS = """--model.size 32 --trainer.max_epochs 2 --trainer.accelerator cpu
--trainer.accumulate_grad_batches 1 --trainer.enable_progress_bar false --data.batch_size 4
--data.num_workers 0"""
PAPER_TINY_FLAGS = {
    "gemtrans": """--model.pretrained false --model.backbone vit_tiny_patch16_224
    --model.patch_size 8
    --model.spatial_depth 2 --model.spatial_width 16 --model.spatial_heads 2
    --model.temporal_width 16 --model.video_width 16 --model.decoder_width 32
    --model.pretrain_epochs 0""",
    "echognn": """--model.widths [4,8] --model.embedding_width 8 --model.attention_width 8
    --model.graph_widths [8] --model.pretrain_epochs 0 --model.marking_weight 0""",
    "pulseheart": """--model.pretrained false --model.frames 2 --data.only.min_frames 1""",
    "r2plus1d": "--model.pretrained false --model.width 4 --model.frames 4 --model.max_clips 2",
    "echoglad": "--model.pretrained false --model.node_width 8",
    "graphecv": "--model.pretrained false --data.labelled_fraction 0.5",
    "unet": "--model.pretrained false --model.encoder_depth 3 --model.decoder_widths [8]",
    "mi": "--model.pretrained false --data.folds 4 --data.fold 0",
    "transporter": """--model.widths [4,4,8] --model.pairs 8 --model.frames 3 --model.shrink 1
    --data.folds 4 --data.fold 0""",
}
PAPERS = {name.partition("/")[0] for name in experiments.list_experiments()}
EXPLAIN_CASES = artifacts._explain_cases
TO_DATA_URI = Picture.to_data_uri
TINY_ARGS = {
    paper: f"{COMMON_TINY_FLAGS} {PAPER_TINY_FLAGS.get(paper, '')}".split() for paper in PAPERS
}


def pytest_collection_modifyitems(items):
    """Run the slow modules first, so that parallel workers finish at about the same time."""
    items.sort(key=lambda item: item.path.parent.name not in ("workflows", "training", "papers"))


def pytest_collection_finish():
    gc.freeze()  # otherwise every full collection traverses the objects of torch's modules


@pytest.fixture(scope="module")
def skip_figure_rasterization():
    """Leave the figures out of reports, for modules that do not inspect them.

    They are still built. Rasterizing them takes a third of a tiny run's time.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Picture, "to_data_uri", lambda _: "data:,")
        yield


@pytest.fixture(scope="module")
def skip_report_figures(skip_figure_rasterization):
    """Also omit the example cases, for modules that test something other than a model's figures."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(artifacts, "_explain_cases", lambda *_: [])
        yield


@pytest.fixture(scope="session", autouse=True)
def _isolated_environment(tmp_path_factory):
    """Keep tests out of the user's cache and off the network."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("ECHO_FRAME_CACHE", str(tmp_path_factory.mktemp("frames")))
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        yield


@pytest.fixture(scope="session")
def tiny_model_args():
    return TINY_ARGS


@pytest.fixture(scope="session")
def get_demo_args(phantoms):
    """The arguments of `train` for a paper's demo, made tiny."""

    def build_arguments(paper, name="demo"):
        dataset = parse_config("fit", ["--config", f"{paper}/{name}"]).build_section("data").name
        return [f"{paper}/{name}", *TINY_ARGS[paper], "--data.root", str(phantoms[dataset])]

    return build_arguments


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    """Twelve studies in each dataset's format, by name. Read-only: see `copy_phantoms`."""
    root = tmp_path_factory.mktemp("phantoms")
    return {
        name: workflows.synth(name, root / name, studies=12) for name in datasets.list_datasets()
    }


@pytest.fixture
def copy_phantoms(phantoms, tmp_path):
    return lambda name: Path(shutil.copytree(phantoms[name], tmp_path / name))


@pytest.fixture(scope="session")
def list_studies():
    """A dataset's studies and findings, before any check."""

    def list_studies(name, directory, **settings):
        findings = Findings()
        data = datasets.get_dataset_class(name)(root=str(directory), **settings)
        return data.list_studies(directory, findings), findings

    return list_studies


@pytest.fixture(scope="session")
def prepare_datamodule():
    """A checked DataModule for a small model."""

    def prepare_small_datamodule(name, directory, inputs=None, **settings):
        data = datasets.get_dataset_class(name)(
            root=str(directory), **{"num_workers": 0} | settings
        )
        data.prepare_studies(inputs or Inputs(("A4C",), 32, 8, 2, labels=("ef",)))
        return data

    return prepare_small_datamodule


@pytest.fixture(scope="session")
def trained_run_directory(phantoms, tmp_path_factory):
    """The directory of a finished GEMTrans run."""
    root, out = phantoms["echonet-dynamic"], tmp_path_factory.mktemp("runs")
    flags = [*TINY_ARGS["gemtrans"], "--data.root", root, "--out", out]
    with pytest.MonkeyPatch.context() as patch:  # the first module to request it may skip figures
        patch.setattr(artifacts, "_explain_cases", EXPLAIN_CASES)
        patch.setattr(Picture, "to_data_uri", TO_DATA_URI)
        return workflows.train("gemtrans/demo", *flags)


@pytest.fixture(scope="session")
def real_data_directory():
    if "ECHO_DATA" not in os.environ:
        pytest.skip("ECHO_DATA names no directory of real data")
    return Path(os.environ["ECHO_DATA"])
