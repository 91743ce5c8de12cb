# A small U-Net learns three structures from phantoms in CAMUS's format, without a download.
seed_everything: 0
trainer:
  max_epochs: 24
  check_val_every_n_epoch: 4
model:
  class_path: echo_lightning.papers.unet.UNet
  init_args:
    views: [A2C, A4C]
    size: 96
    start_size: 64
    pretrained: false
    encoder_depth: 3
    decoder_widths: [32, 16]
    tta: false
    ef_frames: labelled  # a sequence is half a beat
    lr: 5.0e-3
    weight_decay: 0.05
data:
  class_path: echo_lightning.data.datasets.camus.Camus
  init_args:
    root: phantoms:100
    batch_size: 2
    augment:
      rotate: 8.0
      scale: 0.1
      shift: 0.04
