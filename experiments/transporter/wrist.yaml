# The published recipe, for a GPU, on a manifest of your wrist videos. Labels are optional.
seed_everything: 0
trainer:
  max_epochs: 100
model:
  class_path: echo_lightning.papers.transporter.Transporter
  init_args:
    anatomy: wrist
data:
  class_path: echo_lightning.data.datasets.wrist.Wrist
  init_args:
    batch_size: 16
