"""Loggers receive images only with `--log_figures` or a `FigureLogger`, and only of the sector."""

import io
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from echo_lightning import workflows
from echo_lightning.data.datasets.echonet_dynamic import EchoNetDynamic
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.study import Recording
from echo_lightning.errors import UserError
from echo_lightning.evaluation.ef import EF
from echo_lightning.evaluation.pictures import as_seen
from echo_lightning.training.callbacks import FigureLogger
from echo_lightning.training.module import EchoModule
from echo_lightning.training.optimisation import Optimisation
from echo_lightning.workflows.config import parse_config

STORED_RUN = Path(__file__).parents[1] / "fixtures" / "format1" / "pulseheart"
STORED_FLAGS = ["--config", STORED_RUN / "config.yaml", "--ckpt_path", STORED_RUN / "best.ckpt"]


class ConstantEf(EchoModule):
    """Explains with its input, and only once its post-fit stage has run."""

    task = EF
    inputs = Inputs(("A4C",), size=32, frames=2, max_clips=1, labels=("ef",))
    optimisation = Optimisation("adam", 0.1, 0, "constant", 0, EF.monitor("ef_mae"))
    is_fitted = False

    def __init__(self):
        super().__init__()
        self.ef = torch.nn.Parameter(torch.tensor(50.0))

    def losses(self, batch):
        return {"ef": (self.ef - batch["ef"]).abs().mean()}

    def predict(self, batch):
        return {"ef": self.ef.expand(len(batch["ef"]))}

    def after_fit(self, data, fit_stage):
        self.is_fitted = True

    def explain(self, batch):
        return [as_seen(batch)] if self.is_fitted else []


def read_tensorboard_images(directory):
    (path,) = directory.rglob("events.*")
    events = EventAccumulator(str(path)).Reload()
    return {
        tag: np.asarray(Image.open(io.BytesIO(events.Images(tag)[0].encoded_image_string)))
        for tag in events.Tags()["images"]
    }


@pytest.mark.parametrize("is_enabled", [False, True], ids=["default", "opt-in"])
def test_loggers_receive_images_only_with_flag(is_enabled, tmp_path):
    loggers = [
        {"class_path": name, "init_args": {"save_dir": str(tmp_path)}}
        for name in ("TensorBoardLogger", "WandbLogger")
    ]
    flags = ["--log_figures", "true"] if is_enabled else []
    run_directory = workflows.test(
        *STORED_FLAGS, *flags, f"--trainer.logger={loggers}", "--out", tmp_path / "runs"
    )

    study_count = len((STORED_RUN / "predictions.csv").read_text().splitlines()) - 1
    expected = [f"test/example_{index}" for index in range(study_count)] if is_enabled else []
    assert [tag.rpartition("/")[0] for tag in read_tensorboard_images(tmp_path)] == expected
    (wandb_directory,) = tmp_path.glob("wandb/offline-run-*")
    assert len(list(wandb_directory.rglob("*.png"))) == len(expected)
    assert ("log_figures" in (run_directory / "config.yaml").read_text()) == is_enabled


def test_stock_trainer_logs_masked_figures_after_post_fit_stage(phantoms, tmp_path, monkeypatch):
    def create_left_half_mask(recording):
        mask = np.zeros(recording.header.shape, np.uint8)
        mask[:, : mask.shape[1] // 2] = 1
        return mask

    monkeypatch.setattr(Recording, "display_mask", property(create_left_half_mask))
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=1,
        logger=TensorBoardLogger(tmp_path),
        callbacks=[FigureLogger(example_count=1)],
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    model = ConstantEf()
    trainer.fit(model, EchoNetDynamic(root=str(phantoms["echonet-dynamic"]), num_workers=0))

    images = read_tensorboard_images(tmp_path)
    assert list(images) == ["val/example_0/what_the_model_saw"]
    (image,) = images.values()
    assert image[:, :16].any()
    assert not image[:, 16:].any()
    assert model.training


@pytest.mark.parametrize(
    "flags", [[], ["--trainer.logger=CSVLogger", "--trainer.logger.save_dir=."]]
)
def test_flag_requires_image_logger(flags):
    with pytest.raises(UserError, match=r"--log_figures requires --trainer\.logger WandbLogger"):
        parse_config("test", [*STORED_FLAGS, "--log_figures=true", *flags])
