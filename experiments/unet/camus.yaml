# Three structures and biplane EF on CAMUS, with a larger network for a GPU.
seed_everything: 0
auto_batch_size: true
trainer:
  max_epochs: 200
  check_val_every_n_epoch: 10
model:
  class_path: echo_lightning.papers.unet.UNet
  init_args:
    views: [A2C, A4C]
    backbone: resnet34.a1_in1k
    encoder_depth: 5
    decoder_widths: [128, 64, 32]
    lr: 1.0e-3
    ef_frames: labelled  # a sequence is half a beat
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
