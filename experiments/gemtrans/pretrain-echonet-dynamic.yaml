# For a GPU: the paper's ViT-B/16 with a second scale, pretrained on every training video, then
# trained for EF and the cavity's mask. These settings are a starting point, and are not tuned.
seed_everything: 0
auto_batch_size: true
trainer:
  max_epochs: 40
  accumulate_grad_batches: 16
  gradient_clip_val: 1.0
model:
  class_path: echo_lightning.papers.gemtrans.GEMTrans
  init_args:
    target: [ef, segmentation]
    coarse_patch_size: 32
    centre_frames: true
    partial_labels: true
    pretrain_epochs: 100
    optimizer: adamw
    lr: 3.0e-5
    weight_decay: 0.05
    schedule: cosine
data:
  class_path: echo_lightning.data.datasets.echonet_dynamic.EchoNetDynamic
  init_args:
    batch_size: 1
    augment:
      flip: 0.3
