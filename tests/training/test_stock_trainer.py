"""Models and DataModules are complete under a stock `lightning.Trainer`."""

import lightning
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, Subset

from echo_lightning import papers, workflows
from echo_lightning.data import synthetic
from echo_lightning.data.datasets.echonet_dynamic import EchoNetDynamic
from echo_lightning.data.datasets.manifest import Manifest
from echo_lightning.errors import UserError
from echo_lightning.training import checkpoint
from echo_lightning.training.callbacks import BestAndLastCheckpoint
from echo_lightning.training.estimator import EstimatorModule
from echo_lightning.workflows.config import parse_config

pytestmark = pytest.mark.usefixtures("skip_report_figures")

STAGE_FLAGS = {
    "gemtrans": ["--model.prototype_epochs=1"],
    "echognn": ["--model.pretrain_epochs=1", "--data.root=phantoms:24"],
    "pulseheart": ["--model.frozen=true", "--model.balance=undersample", "--data.augment.flip=0"],
}


def create_trainer(directory, **overrides):
    defaults = {"max_epochs": 1, "accelerator": "cpu", "enable_progress_bar": False}
    return lightning.Trainer(default_root_dir=directory, **defaults | overrides)


def assert_nested_equal(actual, expected):
    """Compare state dicts, whose post-fit entries mix tensors, containers and strings."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_nested_equal(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_nested_equal(actual_item, expected_item)
    elif isinstance(expected, torch.Tensor | float):
        torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)
    else:
        assert actual == expected


@pytest.fixture
def build_modules(get_demo_args):
    """A function that returns the seeded model and the DataModule of a paper's tiny demo."""

    def build_paper_modules(paper, *flags):
        config = parse_config(
            "fit", ["--config", *get_demo_args(paper), *STAGE_FLAGS.get(paper, ()), *flags]
        )
        lightning.seed_everything(0, workers=True, verbose=False)
        return config.build_section("model"), config.build_section("data")

    return build_paper_modules


@pytest.mark.parametrize("paper", papers.list_models())
def test_stock_trainer_matches_train_command(paper, get_demo_args, build_modules, tmp_path):
    flags = [*STAGE_FLAGS.get(paper, ()), "--trainer.max_epochs=1"]
    run_directory = workflows.train(*get_demo_args(paper), *flags, "--out", tmp_path)
    expected = checkpoint.read_checkpoint(run_directory / "checkpoints" / "best.ckpt")
    clip_value = parse_config(
        "fit", ["--config", *get_demo_args(paper)]
    ).values.trainer.gradient_clip_val

    model, datamodule = build_modules(paper)
    trainer = create_trainer(tmp_path, gradient_clip_val=clip_value)
    trainer.fit(model, datamodule=datamodule)
    trainer.test(model, datamodule=datamodule, verbose=False)

    saved = checkpoint.read_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert_nested_equal(dict(model.state_dict()), dict(expected["state_dict"]))
    assert_nested_equal(dict(saved["state_dict"]), dict(expected["state_dict"]))
    assert saved["hyper_parameters"] == expected["hyper_parameters"]
    if isinstance(model, EstimatorModule):  # equal results would also follow if neither fitted it
        fitted_state = repr(model.estimator.state_dict())
        model.estimator.reset()
        assert repr(model.estimator.state_dict()) != fitted_state
    for name in ("baseline", "ef_margins", "quality_limits", "layout_classifiers"):
        assert_nested_equal(
            saved[checkpoint.METADATA_KEY][name], expected[checkpoint.METADATA_KEY][name]
        )
    actual = model.predictions.groupby("id").first().select_dtypes("number")
    stored = pd.read_csv(run_directory / "predictions.csv", dtype={"id": str}).set_index("id")
    columns = actual.columns.intersection(stored.select_dtypes("number").columns)
    assert len(columns)
    pd.testing.assert_frame_equal(actual[columns], stored[columns], atol=1e-4, check_dtype=False)


@pytest.mark.parametrize("paper", papers.list_models())
def test_best_checkpoint_by_validation_loss_holds_post_fit_state(paper, build_modules, tmp_path):
    model, datamodule = build_modules(paper)
    # The highest loss selects an early epoch, whose weights differ from the final ones.
    callback = ModelCheckpoint(monitor="val/loss", mode="max")
    trainer = create_trainer(tmp_path, max_epochs=2, callbacks=[callback])
    trainer.fit(model, datamodule=datamodule)

    assert callback.best_model_score.isfinite()
    assert model.training
    saved = checkpoint.read_checkpoint(callback.best_model_path)
    assert_nested_equal(dict(saved["state_dict"]), dict(model.state_dict()))


def test_best_and_last_checkpoint_serves_ckpt_path(build_modules, tmp_path):
    model, datamodule = build_modules("gemtrans")
    callback = BestAndLastCheckpoint(tmp_path / "checkpoints")
    trainer = create_trainer(tmp_path, max_epochs=2, callbacks=[callback])
    trainer.fit(model, datamodule=datamodule)
    (expected,) = trainer.test(model, datamodule=datamodule, verbose=False)

    untrained_model, _ = build_modules("gemtrans")
    (actual,) = trainer.test(untrained_model, datamodule, ckpt_path="best", verbose=False)
    assert actual == pytest.approx(expected, nan_ok=True)
    assert any(name.endswith("_patches") for name in actual)
    trainer.test(model, datamodule, ckpt_path="last", verbose=False)
    assert trainer.ckpt_path == str(tmp_path / "checkpoints" / "last.ckpt")


def test_fit_with_dataloaders_matches_fit_with_datamodule(build_modules, tmp_path):
    expected_model, datamodule = build_modules("echognn")
    create_trainer(tmp_path).fit(expected_model, datamodule=datamodule)

    model, datamodule = build_modules("echognn")
    datamodule.setup("fit", model)
    loaders = datamodule.train_dataloader(), datamodule.val_dataloader()
    create_trainer(tmp_path).fit(model, *loaders)
    assert_nested_equal(dict(model.state_dict()), dict(expected_model.state_dict()))


def test_fit_with_subset_computes_baseline_from_subset(build_modules, tmp_path):
    model, datamodule = build_modules("gemtrans", "--model.prototype_epochs=0")
    datamodule.setup("fit", model)
    subset = Subset(datamodule.train_dataloader().dataset, [0, 2])
    create_trainer(tmp_path).fit(model, DataLoader(subset, batch_size=2))

    first, _, third, *_ = datamodule.studies["train"]
    assert model.metadata.baseline["ef"] == pytest.approx((first.ef + third.ef) / 2)


def test_loaders_with_a_common_patient_are_rejected(build_modules, tmp_path):
    model, datamodule = build_modules("gemtrans")
    datamodule.setup("fit", model)
    dataset = datamodule.train_dataloader().dataset
    loaders = [DataLoader(Subset(dataset, indices)) for indices in ([0, 1], [1, 2])]
    with pytest.raises(UserError, match="1 patients are in both"):
        create_trainer(tmp_path).fit(model, *loaders)


def test_dataloaders_for_other_inputs_are_rejected(build_modules, tmp_path):
    model, datamodule = build_modules("gemtrans")
    with pytest.raises(UserError, match=r'setup\("fit", model\)'):
        create_trainer(tmp_path).fit(model, datamodule.train_dataloader())


def test_learning_rate_finder_sets_lr_and_keeps_pretraining(build_modules, tmp_path, capsys):
    model, datamodule = build_modules("echognn", "--model.schedule=plateau")
    initial_lr = model.hparams.lr
    trainer = create_trainer(tmp_path, max_epochs=10, enable_checkpointing=False)
    finder = Tuner(trainer).lr_find(model, datamodule=datamodule, num_training=14)
    assert model.hparams.lr == finder.suggestion() != initial_lr
    assert "Pretraining" not in capsys.readouterr().out

    trainer = create_trainer(tmp_path)
    trainer.fit(model, datamodule=datamodule)
    assert trainer.optimizers[0].param_groups[0]["lr"] == finder.suggestion()
    assert "Pretraining" in capsys.readouterr().out


def test_resumed_fit_skips_pretraining(build_modules, tmp_path, capsys):
    model, datamodule = build_modules("echognn")
    trainer = create_trainer(tmp_path)
    trainer.fit(model, datamodule=datamodule)
    assert "Pretraining" in capsys.readouterr().out

    model, datamodule = build_modules("echognn")
    path = trainer.checkpoint_callback.best_model_path
    create_trainer(tmp_path, max_epochs=2).fit(model, datamodule=datamodule, ckpt_path=path)
    assert "Pretraining" not in capsys.readouterr().out


def test_fit_keeps_weights_from_load_state_dict(build_modules, tmp_path):
    model, datamodule = build_modules("gemtrans", "--model.prototype_epochs=0")
    model.load_state_dict(model.state_dict() | {"head.6.bias": torch.tensor([7.0])})
    create_trainer(tmp_path, max_epochs=0).fit(model, datamodule=datamodule)
    assert model.state_dict()["head.6.bias"].item() == 7


def test_stock_trainer_rejects_training_files_in_test_split(build_modules, copy_phantoms, tmp_path):
    root = copy_phantoms("echonet-dynamic")
    (root / synthetic.MARKER_FILE_NAME).unlink()
    model, datamodule = build_modules("gemtrans", f"--data.root={root}")
    trainer = create_trainer(tmp_path)
    trainer.fit(model, datamodule=datamodule)

    pd.read_csv(root / "FileList.csv").assign(Split="TEST").to_csv(root / "FileList.csv")
    untrained_model, datamodule = build_modules("gemtrans", f"--data.root={root}")
    with pytest.raises(UserError, match="already seen"):
        trainer.test(untrained_model, datamodule, ckpt_path="best")
    with pytest.raises(UserError, match="already seen"):
        create_trainer(tmp_path).test(model, datamodule.test_dataloader())


def test_generated_manifest_split_is_the_same_in_fit_and_test(phantoms):
    datamodule = Manifest(root=str(phantoms["manifest"]), num_workers=0)
    datamodule.setup("fit")
    training_ids = {study.id for study in datamodule.studies["train"]}

    for test_datamodule in (datamodule, Manifest(root=str(phantoms["manifest"]))):
        test_datamodule.setup("test")
        assert test_datamodule.studies["test"]
        assert training_ids.isdisjoint(study.id for study in test_datamodule.studies["test"])


def test_overriding_configure_callbacks_without_super_is_rejected(build_modules, tmp_path):
    model, datamodule = build_modules("gemtrans")
    model.configure_callbacks = list
    with pytest.raises(UserError, match=r"super\(\).configure_callbacks\(\)"):
        create_trainer(tmp_path).fit(model, datamodule=datamodule)


def test_datamodule_without_model_serves_default_inputs(phantoms):
    datamodule = EchoNetDynamic(root=str(phantoms["echonet-dynamic"]), batch_size=2, num_workers=0)
    datamodule.setup("fit")
    loader = datamodule.train_dataloader()

    assert loader.dataset[0]["frames"].shape == (1, 16, 112, 112)
    batch = next(iter(loader))
    assert batch["frames"].shape == (2, 1, 16, 112, 112)
    assert batch["ef"].isfinite().all()


class PlainModule(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        brightness = batch["frames"].flatten(1).float().mean(1, keepdim=True) / 255
        return (self.linear(brightness)[:, 0] - batch["ef"] / 100).abs().mean()

    def test_step(self, batch):
        self.log("test/loss", self.training_step(batch), batch_size=len(batch["ef"]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_plain_lightning_module_trains_on_datamodule(phantoms, tmp_path):
    datamodule = EchoNetDynamic(root=str(phantoms["echonet-dynamic"]), batch_size=2, num_workers=0)
    model = PlainModule()
    initial_bias = model.linear.bias.item()
    trainer = create_trainer(tmp_path)
    trainer.fit(model, datamodule=datamodule)

    assert model.linear.bias.item() != initial_bias
    assert trainer.test(model, datamodule, verbose=False)[0]["test/loss"] > 0
