# A small Transporter learns keypoints on the pleura of lung phantoms, without labels. It trains
# one of five folds, in about three minutes on two cores.
seed_everything: 0
trainer:
  max_epochs: 20
  check_val_every_n_epoch: 2
model:
  class_path: echo_lightning.papers.transporter.Transporter
  init_args:
    size: 128
    shrink: 2
    widths: [8, 16, 32]
    lr: 3.0e-3
    schedule: cosine
data:
  class_path: echo_lightning.data.datasets.pocus.Pocus
  init_args:
    root: phantoms:200
    fold: 0
    batch_size: 16
