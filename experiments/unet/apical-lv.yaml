# The bundled model's segmenter. `make apical-lv` trains it from the weights of camus-cpu.
seed_everything: 0
trainer:
  max_epochs: 120
  check_val_every_n_epoch: 20
model:
  class_path: echo_lightning.papers.unet.UNet
  init_args:
    views: [A2C, A4C]
    size: 128
    start_size: 96
    temporal_smoothing: true
    ef_frames: labelled  # if a manifest gives ED and ES; otherwise the beats are detected
    lr: 1.5e-3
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
      scanner: 0.65
