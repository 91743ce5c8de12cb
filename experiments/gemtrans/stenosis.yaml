# The published recipe for aortic stenosis, for a GPU. The paper's data is private, so this takes a
# user-supplied manifest, with PLAX and PSAX videos and each study's grade as its category.
seed_everything: 0
auto_batch_size: true
trainer:
  max_epochs: 100
  accumulate_grad_batches: 16
model:
  class_path: echo_lightning.papers.gemtrans.GEMTrans
  init_args:
    target: category
    views: [PLAX, PSAX]
    prototype_epochs: 10
data:
  class_path: echo_lightning.data.datasets.manifest.Manifest
  init_args:
    batch_size: 1
    augment:
      flip: 0.3
      crop: 0.3
