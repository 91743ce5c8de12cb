# Normal against abnormal lungs over all of POCUS, in about 15 minutes on two cores. Each of the
# five folds trains a separate network, without that fold's test patients.
seed_everything: 0
trainer:
  max_epochs: 16
  check_val_every_n_epoch: 2
model:
  class_path: echo_lightning.papers.transporter.Transporter
  init_args:
    size: 128
    shrink: 2
    attenuation: lung  # as in the authors' code: the paper's gain darkens a shallow pleura
    widths: [8, 16, 32]
    lr: 5.0e-3
    schedule: cosine
data:
  class_path: echo_lightning.data.datasets.pocus.Pocus
  init_args:
    batch_size: 16
