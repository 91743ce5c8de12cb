# Biplane EF from the ED and ES frames of CAMUS, in about 11 minutes on two cores.
seed_everything: 0
trainer:
  max_epochs: 120
  check_val_every_n_epoch: 5
model:
  class_path: echo_lightning.papers.echognn.EchoGNN
  init_args:
    views: [A2C, A4C]
    sampling: phases
    frames: 2
    size: 96
    mean: 0.2
    std: 0.22
    channel_dropout: 0.0
    dropout: 0.0
    pretrain_epochs: 0  # every frame is ED or ES
    # 350 EF labels are too few to localize the ventricle; these two losses are not in the paper.
    mask_weight: 1.0
    area_weight: 0.3
    optimizer: adamw
    lr: 2.0e-3
    weight_decay: 0.1
    schedule: cosine
    monitor: ef_mae
data:
  class_path: echo_lightning.data.datasets.camus.Camus
  init_args:
    batch_size: 8
    augment:
      rotate: 8.0
      scale: 0.1
      shift: 0.04
      gamma: 0.3
      gain: 0.2
