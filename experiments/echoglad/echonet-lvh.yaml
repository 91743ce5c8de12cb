# The published recipe, for a GPU, on a dataset for which the paper gives no figures.
seed_everything: 0
auto_batch_size: true
trainer:
  max_epochs: 100
model:
  class_path: echo_lightning.papers.echoglad.EchoGLAD
  init_args:
    views: [PLAX]
data:
  class_path: echo_lightning.data.datasets.echonet_lvh.EchoNetLVH
  init_args:
    batch_size: 1
