# The published recipe, for a GPU. The other settings are the model's defaults: r2plus1d_18 with
# Kinetics-400 weights, 32 frames at stride 2 and 112 pixels, and SGD at 1e-4.
seed_everything: 0
auto_batch_size: true
trainer:
  max_epochs: 45
model:
  class_path: echo_lightning.papers.r2plus1d.R2Plus1D
  init_args:
    views: [A4C]
data:
  class_path: echo_lightning.data.datasets.echonet_dynamic.EchoNetDynamic
  init_args:
    batch_size: 20  # over all devices
    augment:
      shift: 0.107  # 12 of 112 pixels; the authors pad by 12 pixels and crop randomly
