from types import SimpleNamespace

import pytest
import torch

from echo_lightning.evaluation.ef import EF
from echo_lightning.training.optimisation import Optimisation, compute_cosine_factor

R2 = EF.metrics[2]


@pytest.mark.parametrize(("gain", "lr"), [(0.02, 1e-5), (0, 0.5e-5)])
def test_plateau_schedule_halves_lr_only_when_r2_stalls(gain, lr):
    trainer = SimpleNamespace(gradient_clip_val=None, check_val_every_n_epoch=1)
    optimisation = Optimisation("adam", 1e-5, 1e-6, "plateau", patience=10, monitor=R2)
    config = optimisation.create_optimizer_config([torch.nn.Parameter(torch.zeros(1))], trainer)
    for epoch in range(12):
        config["lr_scheduler"]["scheduler"].step(0.5 + gain * epoch)
    assert config["optimizer"].param_groups[0]["lr"] == pytest.approx(lr)


def test_cosine_schedule_warms_up_for_a_tenth_and_ends_at_zero():
    factors = [compute_cosine_factor(step, 100) for step in (0, 4, 10, 55, 100)]
    assert factors == pytest.approx([0.1, 0.5, 1, 0.5, 0])
