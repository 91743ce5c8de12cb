# The paper's stenosis recipe, for a GPU, on the public TMED-2, which the paper did not use.
seed_everything: 0
auto_batch_size: true
trainer:
  max_epochs: 100
model:
  class_path: echo_lightning.papers.gemtrans.GEMTrans
  init_args:
    target: category
    views: [PLAX, PSAX]
    frames: 1  # its images are stills
    stride: 1
    pairings: 32  # so that each of a study's many stills is evaluated
    prototype_epochs: 10
    monitor: balanced_accuracy
data:
  class_path: echo_lightning.data.datasets.tmed2.Tmed2
  init_args:
    batch_size: 16
    augment:
      flip: 0.3
      crop: 0.3
