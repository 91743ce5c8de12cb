# Classifies reduced EF against the rest on phantoms, in about two minutes on two cores. A small
# backbone is trained from scratch, so nothing is downloaded.
seed_everything: 0
trainer:
  max_epochs: 20
  check_val_every_n_epoch: 2
model:
  class_path: echo_lightning.papers.pulseheart.PulseHeart
  init_args:
    size: 48
    frames: 8
    backbone: resnet10t
    encoder_depth: 3
    pretrained: false
    frozen: false
    balance: weigh
    ef_weight: 1.0  # not in the paper: the class label alone is a weak training signal
    optimizer: adamw
    lr: 2.0e-3
    weight_decay: 0.05
    schedule: cosine
data:
  class_path: echo_lightning.data.datasets.echonet_dynamic.EchoNetDynamic
  init_args:
    root: phantoms:600
    batch_size: 8
    augment:
      flip: 0.5
