# The wall and its motion on CAMUS, in about 13 minutes on two cores. CAMUS has no infarct labels,
# so no classifier is fitted.
seed_everything: 0
trainer:
  max_epochs: 48
  check_val_every_n_epoch: 4
model:
  class_path: echo_lightning.papers.mi.WallMotion
  init_args:
    views: [A4C, A2C]
    size: 160
    frames: 1  # so that a batch has more patients
    backbone: resnet18.a1_in1k
    loss: dice
    neighbours: true
    optimizer: adamw
    lr: 2.0e-3
    weight_decay: 0.2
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
