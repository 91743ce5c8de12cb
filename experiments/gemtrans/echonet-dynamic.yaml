# The published recipe, for a GPU. Settings that are not here are the model's defaults,
# which are the paper's: ViT-B/16 at 224 pixels, 32 frames at stride 2, Adam at 1e-5.
seed_everything: 0
auto_batch_size: true
trainer:
  max_epochs: 100
  # The paper's batch size is 16: this times data.batch_size, on any number of devices.
  accumulate_grad_batches: 16
model:
  class_path: echo_lightning.papers.gemtrans.GEMTrans
  init_args:
    views: [A4C]
data:
  class_path: echo_lightning.data.datasets.echonet_dynamic.EchoNetDynamic
  init_args:
    batch_size: 1
    augment:
      flip: 0.3
