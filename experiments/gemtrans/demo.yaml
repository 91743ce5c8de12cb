# A small GEMTrans that learns EF from simulated hearts in about three minutes on two cores.
seed_everything: 0
trainer:
  max_epochs: 50
  gradient_clip_val: 1.0
model:
  class_path: echo_lightning.papers.gemtrans.GEMTrans
  init_args:
    size: 48
    frames: 12
    stride: 4
    backbone: vit_tiny_patch16_224
    pretrained: false
    patch_size: 8
    spatial_depth: 2
    spatial_width: 64
    spatial_heads: 2
    temporal_width: 64
    video_width: 64
    video_depth: 1
    video_mlp_width: 128
    dropout: 0.0
    # These two settings, not in the paper, compensate for no pretraining and few studies.
    centre_frames: true
    mask_weight: 0.3
    optimizer: adamw
    lr: 1.0e-3
    weight_decay: 0.05
    schedule: cosine
    monitor: ef_mae
data:
  class_path: echo_lightning.data.datasets.echonet_dynamic.EchoNetDynamic
  init_args:
    root: phantoms:600
    batch_size: 8
    augment:
      flip: 0.3
