"""A step of GEMTrans's masked pretraining, beside a supervised step on the same clips."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from models import build_modules
from timing import DEVICE, Timings, time_against_reference
from torch import Tensor, nn

from echo_lightning.papers.gemtrans import GEMTrans
from echo_lightning.papers.gemtrans.reconstruction import MaskedReconstruction

FLAGS_BY_EXPERIMENT = {
    "pretrain-demo": (),
    "pretrain-camus": (),
    "pretrain-echonet-dynamic": ("--model.frames=8",),  # a quarter of the recipe's, to save time
}


def benchmark_pretraining() -> Timings:
    """Time both steps of each recipe with 75% of the patches masked, including AdamW's update."""
    for name, flags in FLAGS_BY_EXPERIMENT.items():
        common_flags = ("--model.patch_masking=0.75", "--data.labelled_fraction=1")
        model, data = build_modules(f"gemtrans/{name}", *common_flags, *flags)
        assert isinstance(model, GEMTrans)
        objective = MaskedReconstruction(model.encoder, model.hparams).to(DEVICE)
        batch = model.to(DEVICE).move_batch_to_device(next(iter(data.train_dataloader())))
        pretraining_step = _create_step(
            partial(objective.compute_losses, model.encoder, batch),
            [*model.encoder.parameters(), *objective.parameters()],
        )
        supervised_step = _create_step(partial(model.losses, batch), model.parameters())
        yield from time_against_reference(name, pretraining_step, supervised_step, "supervised")


def _create_step(
    compute_losses: Callable[[], dict[str, Tensor]], parameters: Iterable[nn.Parameter]
) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(parameters, 1e-5, fused=True)

    def run_step() -> None:
        optimizer.zero_grad()
        torch.stack(list(compute_losses().values())).sum().backward()
        optimizer.step()

    return run_step
