# The published recipe, for a GPU: five folds of the 109 echoes that have wall masks. Omitted
# settings have the model's defaults, which are the paper's. Without the videos it needs no GPU.
seed_everything: 0
auto_batch_size: true
trainer:
  # An epoch samples 4 of about 22 frames per beat, so this equals the paper's 25 full passes.
  max_epochs: 135
  check_val_every_n_epoch: 5
model:
  class_path: echo_lightning.papers.mi.WallMotion
  init_args:
    views: [A4C]
data:
  class_path: echo_lightning.data.datasets.hmc_qu.HmcQu
  init_args:
    only: {traced: true}
    batch_size: 8  # of 4 frames each: the paper's 32
