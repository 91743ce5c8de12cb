# An R(2+1)D at one eighth of the width, trained from scratch on simulated hearts on a CPU.
seed_everything: 0
trainer:
  max_epochs: 8
  check_val_every_n_epoch: 2
model:
  class_path: echo_lightning.papers.r2plus1d.R2Plus1D
  init_args:
    size: 40
    frames: 8
    stride: 5
    subtract_mean_frame: true  # not in the paper; the network then receives only motion
    width: 8
    pretrained: false
    optimizer: adamw
    lr: 5.0e-3
    weight_decay: 0.01
    schedule: cosine
    monitor: ef_mae
data:
  class_path: echo_lightning.data.datasets.echonet_dynamic.EchoNetDynamic
  init_args:
    root: phantoms:600
    batch_size: 8
