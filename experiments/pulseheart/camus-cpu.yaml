# Reduced EF against the rest, from the ED and ES frames of CAMUS, in about 9 minutes on two cores.
seed_everything: 0
trainer:
  max_epochs: 36
  check_val_every_n_epoch: 3
model:
  class_path: echo_lightning.papers.pulseheart.PulseHeart
  init_args:
    views: [A2C, A4C]
    sampling: phases
    frames: 2
    size: 128
    backbone: resnet18.a1_in1k
    encoder_depth: 4
    frozen: false
    balance: weigh
    # Auxiliary losses, not in the paper: 350 class labels are too few to localize the ventricle.
    ef_weight: 3.0
    mask_weight: 10.0
    area_weight: 3.0
    optimizer: adamw
    lr: 1.0e-3
    weight_decay: 0.05
    schedule: cosine
data:
  class_path: echo_lightning.data.datasets.camus.Camus
  init_args:
    batch_size: 4
    augment:
      rotate: 8.0
      scale: 0.1
      shift: 0.04
      gamma: 0.3
      gain: 0.2
