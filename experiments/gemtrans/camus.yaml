# The paper's biplane recipe, for a GPU, with CAMUS instead of the private biplane set.
seed_everything: 0
auto_batch_size: true
trainer:
  max_epochs: 100
  accumulate_grad_batches: 16
model:
  class_path: echo_lightning.papers.gemtrans.GEMTrans
  init_args:
    views: [A2C, A4C]
    # A sequence is half a beat, so a clip must span all of it to contain both ED and ES.
    sampling: whole
    stride: 1
data:
  class_path: echo_lightning.data.datasets.camus.Camus
  init_args:
    batch_size: 1
    augment:
      flip: 0.3
