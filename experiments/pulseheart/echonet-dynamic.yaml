# The published recipe: a frozen MoViNet A0 and one new layer, on the study's balanced set S.
# Omitted settings use the model's defaults, which are the paper's. The features are cached, so a
# CPU is sufficient. --model.target not-preserved selects set L, and three-way selects set M.
seed_everything: 42
trainer:
  max_epochs: 10
model:
  class_path: echo_lightning.papers.pulseheart.PulseHeart
  init_args:
    target: reduced
data:
  class_path: echo_lightning.data.datasets.echonet_dynamic.EchoNetDynamic
  init_args:
    batch_size: 20
    only: {size: 112, fps: 50, min_frames: 100, max_frames: 250}
