"""The private Lightning members that `lightning_compat` relies on behave as it assumes."""

import signal

import lightning
import pytest
import torch
from lightning.pytorch.demos.boring_classes import BoringDataModule, BoringModel
from lightning.pytorch.loggers import WandbLogger

from echo_lightning import lightning_compat


class ProbeModel(BoringModel):
    """Stores the result of `probe(trainer)` at the start of training."""

    def __init__(self, probe):
        super().__init__()
        self.probe = probe

    def on_train_start(self):
        self.probe_result = self.probe(self.trainer)


def create_trainer(**overrides):
    limits = {"max_epochs": 2, "limit_train_batches": 1, "limit_val_batches": 1}
    outputs = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return lightning.Trainer(accelerator="cpu", **limits | outputs | overrides)


def test_progress_bar_counts_epochs_from_one(capsys):
    progress_bar = lightning_compat.OneBasedProgressBar()
    create_trainer(callbacks=[progress_bar], enable_progress_bar=True).fit(BoringModel())
    assert "Epoch 2/2" in capsys.readouterr().out


def test_attached_trainer_is_none_before_fit():
    model = BoringModel()
    assert lightning_compat.get_attached_trainer(model) is None
    trainer = create_trainer()
    trainer.fit(model)
    assert lightning_compat.get_attached_trainer(model) is trainer


def test_epoch_progress_is_restored_from_checkpoint(tmp_path):
    trainer = create_trainer()
    trainer.fit(BoringModel())
    trainer.save_checkpoint(tmp_path / "last.ckpt")

    new_trainer = create_trainer()
    assert lightning_compat.get_processed_epoch_count(new_trainer) == 0
    lightning_compat.restore_epoch_progress(new_trainer, torch.load(tmp_path / "last.ckpt"))
    assert lightning_compat.get_processed_epoch_count(new_trainer) == 2


def test_dataloader_arguments_are_those_passed_to_fit():
    model = ProbeModel(lightning_compat.get_dataloader_arguments)
    loader = model.train_dataloader()
    create_trainer().fit(model, loader)
    assert model.probe_result == {"train": loader, "val": model}

    datamodule = BoringDataModule()
    create_trainer().fit(model, datamodule=datamodule)
    assert model.probe_result == {"train": datamodule, "val": datamodule}


@pytest.mark.parametrize(("strategy", "expected"), [("ddp", False), ("ddp_spawn", True)])
def test_spawning_strategy_is_detected(strategy, expected):
    trainer = create_trainer(strategy=strategy, devices=2)
    assert lightning_compat.is_spawning_processes(trainer) == expected


@pytest.mark.parametrize("offline", [False, True])
def test_wandb_offline_flag_is_read_from_the_logger(offline, tmp_path):
    logger = WandbLogger(offline=offline, save_dir=tmp_path)  # starts no run until it is used
    assert lightning_compat.is_wandb_offline(logger) is offline


def test_single_device_launches_no_process():
    assert lightning_compat.launch_processes(create_trainer()) == []


def test_disabled_signal_handlers_are_not_registered():
    model = ProbeModel(lambda _: signal.getsignal(signal.SIGTERM))
    create_trainer().fit(model)
    assert model.probe_result != signal.getsignal(signal.SIGTERM)

    trainer = create_trainer()
    lightning_compat.disable_signal_handlers(trainer)
    trainer.fit(model)
    assert model.probe_result == signal.getsignal(signal.SIGTERM)


def test_keep_on_device_skips_move_in_teardown(monkeypatch):
    moved_modules = []
    monkeypatch.setattr(BoringModel, "cpu", lambda module: moved_modules.append(module))
    model = BoringModel()
    with lightning_compat.keep_on_device(model):
        create_trainer().fit(model)
    assert moved_modules == []

    create_trainer().fit(model)
    assert moved_modules == [model]
