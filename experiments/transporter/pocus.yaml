# The published recipe, for a GPU, on five folds of POCUS; the paper's videos are private.
# Omitted settings use the model's defaults, which are the paper's.
seed_everything: 0
trainer:
  max_epochs: 100
model:
  class_path: echo_lightning.papers.transporter.Transporter
  init_args:
    anatomy: lung
data:
  class_path: echo_lightning.data.datasets.pocus.Pocus
  init_args:
    batch_size: 16
