# Biplane EF from the ED and ES frames of CAMUS, in about 15 minutes on two cores.
seed_everything: 0
trainer:
  max_epochs: 72
  gradient_clip_val: 1.0
model:
  class_path: echo_lightning.papers.gemtrans.GEMTrans
  init_args:
    views: [A2C, A4C]
    sampling: phases
    frames: 2
    stride: 1
    size: 112
    mean: 0.2
    std: 0.22
    backbone: vit_tiny_patch16_224.augreg_in21k_ft_in1k
    spatial_depth: 6
    temporal_width: 96
    video_width: 64
    video_depth: 1
    video_mlp_width: 128
    dropout: 0.0
    # 350 EF labels are too few to localize the ventricle. These four settings are not in the paper.
    mask_weight: 3.0
    area_weight: 1.0
    centre_frames: true
    ef_loss: mae
    temporal_weight: 0.0  # every frame is ED or ES
    optimizer: adamw
    lr: 3.0e-4
    weight_decay: 0.05
    schedule: cosine
    monitor: ef_mae
data:
  class_path: echo_lightning.data.datasets.camus.Camus
  init_args:
    batch_size: 8
    augment:
      rotate: 12.0
      scale: 0.15
      shift: 0.06
      gamma: 0.3
      gain: 0.2
