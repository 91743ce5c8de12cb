# Normal against abnormal lungs over all of POCUS with the joint classification head, in about ten
# minutes on one core. Each of the five folds selects its epoch on its own validation patients.
seed_everything: 0
trainer:
  max_epochs: 10
  check_val_every_n_epoch: 2
model:
  class_path: echo_lightning.papers.transporter.Transporter
  init_args:
    size: 128
    shrink: 4
    attenuation: lung
    intensity_map: true
    sqrt_maps: true
    widths: [8, 16, 32]
    map_augmentation: 1.0
    classification_weight: 0.01
    optimizer: adamw
    lr: 5.0e-3
    weight_decay: 0.05
    schedule: cosine
data:
  class_path: echo_lightning.data.datasets.pocus.Pocus
  init_args:
    batch_size: 16
