# The published recipe, for a GPU. Omitted settings have the model's defaults, which are
# the paper's: FgSegNet_S with RMSprop, k = 30, ε = 0.2 and α = 1.
# Add --data.labelled_fraction 0.05 for the paper's smallest label fraction.
seed_everything: 0
auto_batch_size: true
trainer:
  max_epochs: 200
  callbacks:
    - class_path: lightning.pytorch.callbacks.EarlyStopping
      init_args: {monitor: val/dice_lv, mode: max, patience: 10}
model:
  class_path: echo_lightning.papers.graphecv.GraphECV
  init_args:
    views: [A4C]
data:
  class_path: echo_lightning.data.datasets.echonet_dynamic.EchoNetDynamic
  init_args:
    batch_size: 3  # studies of two traced frames; the paper's batch is five frames
