"""Train the bundled view classifier: python -m recipes.apical_lv.train_views --help."""

import argparse
from pathlib import Path
from typing import Any

import lightning
import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader, Subset

from echo_lightning import weights
from echo_lightning.data.datasets.camus import Camus
from echo_lightning.data.datasets.pocus import Pocus
from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.study import Study
from echo_lightning.nn.view_classifier import IMAGE_SIZE, ViewClassifier
from echo_lightning.training.optimisation import compute_cosine_factor
from recipes.apical_lv.view_dataset import ViewDataset

BATCH_SIZE = 32
# The image size, sample indices and peak learning rate of each stage
STAGES = ((80, range(48_000), 2e-3), (IMAGE_SIZE, range(48_000, 96_000), 1e-3))
WEIGHT_DECAY = 0.1
LABEL_SMOOTHING = 0.02


class ViewTraining(lightning.LightningModule):
    """Trains a `ViewClassifier` from its ImageNet weights."""

    def __init__(self) -> None:
        super().__init__()
        self.network = ViewClassifier().to(memory_format=torch.channels_last)
        self.network.encoder.load_pretrained(None)
        self.learning_rate = 0.0

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        images, targets = batch
        logits = self.network(images)
        loss = functional.cross_entropy(logits, targets, label_smoothing=LABEL_SMOOTHING)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(
            self.parameters(), self.learning_rate, weight_decay=WEIGHT_DECAY, fused=True
        )
        step_count = int(self.trainer.estimated_stepping_batches)
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: compute_cosine_factor(step, step_count)
        )
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def read_training_studies(data: EchoDataModule, views: tuple[str, ...]) -> list[Study]:
    """Validate a dataset's training split, and return its studies."""
    data.prepare_studies(Inputs(views, IMAGE_SIZE, frames=1), splits=["train"])
    return data.studies["train"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--camus", required=True, metavar="DIR")
    parser.add_argument("--pocus", required=True, metavar="DIR")
    parser.add_argument("--out", default=weights.VIEW_CLASSIFIER_PATH, metavar="FILE")
    parser.add_argument("--worker-count", type=int, default=0)
    options = parser.parse_args()

    lightning.seed_everything(0)
    dataset = ViewDataset(
        read_training_studies(Camus(root=options.camus), ("A4C", "A2C")),
        read_training_studies(Pocus(root=options.pocus, fold=0), ("LUNG",)),
    )
    model = ViewTraining()
    for image_size, indices, learning_rate in STAGES:
        dataset.image_size = image_size
        model.learning_rate = learning_rate
        loader = DataLoader(Subset(dataset, indices), BATCH_SIZE, num_workers=options.worker_count)
        trainer = lightning.Trainer(
            max_epochs=1, devices=1, logger=False, enable_checkpointing=False
        )
        trainer.fit(model, loader)
    state_dict = {
        name: (tensor.half() if tensor.is_floating_point() else tensor).contiguous()
        for name, tensor in model.network.state_dict().items()
    }
    Path(options.out).write_bytes(safetensors.torch.save(state_dict))


if __name__ == "__main__":
    main()
