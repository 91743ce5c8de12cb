# The paper's two-view recipe, for a GPU, on a dataset that the paper did not use.
# Fold 0 tests and fold 1 validates; --data.fold K moves both, and --data.folds 10 runs all.
seed_everything: 0
auto_batch_size: true
trainer:
  max_epochs: 100
  accumulate_grad_batches: 16
model:
  class_path: echo_lightning.papers.gemtrans.GEMTrans
  init_args:
    views: [A4C, PSAX]
data:
  class_path: echo_lightning.data.datasets.echonet_pediatric.EchoNetPediatric
  init_args:
    batch_size: 1
    augment:
      flip: 0.3
