# The published recipe, for a GPU. See graphecv/echonet-dynamic for details.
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
    views: [A2C, A4C]
    size: 224
    ef_frames: labelled  # a sequence is half a beat
data:
  class_path: echo_lightning.data.datasets.camus.Camus
  init_args:
    batch_size: 1  # a study has four traced frames; the paper's batch is five
