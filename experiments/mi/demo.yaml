# Trains a small U-Net to segment the wall in phantoms, half of which have one hypokinetic segment,
# and fits the classifiers to its motion. One fold of five takes about two minutes on two cores.
seed_everything: 0
trainer:
  max_epochs: 30
  check_val_every_n_epoch: 3
model:
  class_path: echo_lightning.papers.mi.WallMotion
  init_args:
    size: 96
    frames: 2
    backbone: resnet18.a1_in1k
    pretrained: false
    encoder_depth: 3
    decoder_widths: [32, 16]
    loss: dice
    optimizer: adamw
    lr: 3.0e-3
    weight_decay: 0.05
    schedule: cosine
data:
  class_path: echo_lightning.data.datasets.hmc_qu.HmcQu
  init_args:
    root: phantoms:250
    fold: 0
    batch_size: 4
    augment:
      rotate: 8.0
      scale: 0.1
      shift: 0.04
      gamma: 0.3
      gain: 0.2
