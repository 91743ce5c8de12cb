"""The baselines' CPU training steps, alternating with a plain torch loop on the same network.

Both start from the same weights, and their first losses and gradients must agree.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from lightning.pytorch import Trainer
from models import build_modules, compare_steps, concatenate_gradients
from timing import Timings, time_against_reference
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.video import r2plus1d_18

from echo_lightning.data.batch import Batch
from echo_lightning.nn import segmentation_losses
from echo_lightning.nn.unet import UNet
from echo_lightning.training.module import EchoModule
from echo_lightning.training.optimisation import SGD_MOMENTUM


def benchmark_plain_torch() -> Timings:
    yield from _time_unet()
    yield from _time_r2plus1d()


def _time_unet() -> Timings:
    model, data = build_modules("unet/camus-cpu", "--model.start_size=null")
    batch = next(iter(data.train_dataloader()))
    settings = [model.hparams[name] for name in ("backbone", "encoder_depth", "decoder_widths")]
    network = UNet(*settings, len(model.structures))
    # A plain loop keeps torch's default memory format.
    network.encoder.normalize.register_forward_hook(lambda *args: args[-1].contiguous())

    def compute_loss() -> Tensor:
        frames, targets = model.select_annotated_frames(batch)
        logits = network(frames[:, None] / 255)
        return segmentation_losses.compute_dice_cross_entropy(logits, targets)

    optimisation = model.optimisation
    optimizer = torch.optim.AdamW(
        network.parameters(), optimisation.lr, weight_decay=optimisation.weight_decay
    )
    label = f"U-Net, {batch['traced'].sum()} frames at {model.inputs.size} pixels"
    yield from _time_steps(label, model, batch, network, compute_loss, optimizer)


def _time_r2plus1d() -> Timings:
    model, data = build_modules("r2plus1d/echonet-dynamic", "--data.batch_size=2")
    batch = next(iter(data.train_dataloader()))
    network = r2plus1d_18(num_classes=1)

    def compute_loss() -> Tensor:
        clips = model.standardize_clips(batch["frames"][:, 0], batch["valid"][:, 0])
        return functional.mse_loss(network(clips)[:, 0], batch["ef"])

    optimisation = model.optimisation
    optimizer = torch.optim.SGD(
        network.parameters(), optimisation.lr, SGD_MOMENTUM, weight_decay=optimisation.weight_decay
    )
    label = f"R(2+1)D, two clips of {model.inputs.frames} frames at {model.inputs.size} pixels"
    yield from _time_steps(label, model, batch, network, compute_loss, optimizer)


def _time_steps(
    label: str,
    model: EchoModule,
    batch: Batch,
    plain_network: nn.Module,
    compute_plain_loss: Callable[[], Tensor],
    plain_optimizer: torch.optim.Optimizer,
) -> Timings:
    """Time the forward pass, backward pass and update of `model` and of `plain_network`."""
    plain_network.load_state_dict(model.network.state_dict())
    trainer = Trainer(accelerator="cpu", logger=False)
    optimisation = replace(model.optimisation, schedule="constant")
    optimizer = optimisation.create_optimizer_config(model.parameters(), trainer)["optimizer"]
    first_steps: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def run_step(
        network: nn.Module, compute_loss: Callable[[], Tensor], optimizer: torch.optim.Optimizer
    ) -> None:
        optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        if network not in first_steps:  # the warm-up call
            first_steps[network] = (loss.detach(), concatenate_gradients(network))
        optimizer.step()

    timings = list(
        time_against_reference(
            f"{label}: training step",
            lambda: run_step(model, lambda: sum(model.losses(batch).values()), optimizer),
            lambda: run_step(plain_network, compute_plain_loss, plain_optimizer),
            "plain torch",
        )
    )
    errors = compare_steps(first_steps[model], first_steps[plain_network])
    (label, seconds), (_, plain_seconds) = timings
    yield label, seconds, {"speedup": plain_seconds / seconds} | errors
    yield timings[1]
