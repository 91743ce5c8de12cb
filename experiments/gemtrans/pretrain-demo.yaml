# A small GEMTrans pretrains on simulated hearts, and learns EF from the tenth that are labeled:
# about five minutes.
seed_everything: 0
trainer:
  max_epochs: 5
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
    centre_frames: true
    normalise_frames: true
    partial_labels: true
    pretrain_epochs: 80
    pretrain_lr: 5.0e-4
    patch_masking: 0.5
    frame_masking: 0.5
    decoder_width: 32
    optimizer: adamw
    lr: 3.0e-4
    weight_decay: 0.05
    schedule: cosine
data:
  class_path: echo_lightning.data.datasets.echonet_dynamic.EchoNetDynamic
  init_args:
    root: phantoms:600
    labelled_fraction: 0.1
    batch_size: 8
    augment:
      flip: 0.3
