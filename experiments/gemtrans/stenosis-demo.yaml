# A small GEMTrans grades simulated aortic valves, listed in a manifest, and then fits prototypes:
# about three minutes on two cores.
seed_everything: 0
trainer:
  max_epochs: 44
  check_val_every_n_epoch: 4
  gradient_clip_val: 1.0
model:
  class_path: echo_lightning.papers.gemtrans.GEMTrans
  init_args:
    target: category
    views: [PLAX, PSAX]
    size: 48
    frames: 3
    stride: 7
    backbone: vit_tiny_patch16_224
    pretrained: false
    patch_size: 6
    spatial_depth: 2
    spatial_width: 48
    spatial_heads: 2
    temporal_width: 64
    temporal_depth: 1
    video_width: 64
    video_depth: 1
    video_mlp_width: 128
    dropout: 0.0
    normalise_frames: true  # not in the paper; from scratch, frame embeddings collapse without it
    # From the seventh epoch a penalty separates the prototypes, which moves them off a small valve.
    prototype_epochs: 6
    prototype_lr: 1.0e-2
    prototype_patches: 0.06  # four of 64, which is about the valve's size
    optimizer: adamw
    lr: 1.0e-3
    weight_decay: 0.05
    schedule: cosine
data:
  class_path: echo_lightning.data.datasets.manifest.Manifest
  init_args:
    root: phantoms:1400
    batch_size: 32
    augment:
      flip: 0.3
      crop: 0.15
