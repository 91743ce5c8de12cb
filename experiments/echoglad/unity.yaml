# The published recipe, for a GPU. Omitted settings are the model's defaults, which are
# the paper's: 224 pixels, seven coarse grids, and Adam at 1e-3.
seed_everything: 0
auto_batch_size: true
trainer:
  max_epochs: 100
model:
  class_path: echo_lightning.papers.echoglad.EchoGLAD
  init_args:
    crop: 608
data:
  class_path: echo_lightning.data.datasets.unity.Unity
  init_args:
    complete: true
    batch_size: 1
