# Three structures and biplane EF on CAMUS, within 30 minutes on two cores.
seed_everything: 0
trainer:
  max_epochs: 56
  check_val_every_n_epoch: 14
model:
  class_path: echo_lightning.papers.unet.UNet
  init_args:
    views: [A2C, A4C]
    size: 160
    start_size: 80
    ef_frames: labelled  # a sequence is half a beat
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
