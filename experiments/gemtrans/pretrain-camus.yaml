# Masked pretraining on all of CAMUS, then EF and the cavity's mask from a tenth of its labels.
seed_everything: 0
trainer:
  max_epochs: 6  # each repeats the labeled studies ten times
  check_val_every_n_epoch: 6
  gradient_clip_val: 1.0
model:
  class_path: echo_lightning.papers.gemtrans.GEMTrans
  init_args:
    target: [ef, segmentation]
    target_weights: [1.0, 3.0]
    views: [A2C, A4C]
    sampling: whole  # a sequence's first and last frames, which are ED and ES
    frames: 2
    stride: 1
    size: 96
    mean: 0.2
    std: 0.22
    backbone: vit_tiny_patch16_224.augreg_in21k_ft_in1k
    pretrained: false
    sincos_positions: true
    spatial_depth: 3
    temporal_width: 96
    video_width: 64
    video_depth: 1
    video_mlp_width: 128
    dropout: 0.0
    area_weight: 1.0
    centre_frames: true
    ef_loss: mae
    temporal_weight: 0.0  # every frame is ED or ES
    pretrain_epochs: 40
    pretrain_lr: 5.0e-4
    activity_weight: 0.3  # two frames say little about motion
    decoder_width: 64
    optimizer: adamw
    lr: 3.0e-4
    weight_decay: 0.05
    schedule: cosine
data:
  class_path: echo_lightning.data.datasets.camus.Camus
  init_args:
    labelled_fraction: 0.1
    batch_size: 8
    augment:
      rotate: 12.0
      scale: 0.15
      shift: 0.06
      gamma: 0.3
      gain: 0.2
