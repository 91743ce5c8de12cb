# The published recipe, for a GPU. Omitted settings are the model's defaults, which are
# the paper's: 64 frames at 112 pixels, 1,000 epochs of pretraining, then Adam at 1e-4.
seed_everything: 0
auto_batch_size: true
trainer:
  max_epochs: 2500
  callbacks:
    - class_path: lightning.pytorch.callbacks.EarlyStopping
      init_args: {monitor: val/ef_r2, mode: max, patience: 300}
model:
  class_path: echo_lightning.papers.echognn.EchoGNN
  init_args:
    views: [A4C]
data:
  class_path: echo_lightning.data.datasets.echonet_dynamic.EchoNetDynamic
  init_args:
    batch_size: 80  # over all devices; lower it if memory runs out
    augment:
      zoom: 0.5
