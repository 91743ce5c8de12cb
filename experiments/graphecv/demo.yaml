# Trains a small U-Net on 14 labeled and 126 unlabeled phantoms, in about three minutes on two
# cores. EF is computed from the beats that are detected in each full video.
seed_everything: 0
trainer:
  max_epochs: 40
  check_val_every_n_epoch: 2
model:
  class_path: echo_lightning.papers.graphecv.GraphECV
  init_args:
    size: 96
    segmenter: unet
    pretrained: false
    encoder_depth: 3
    decoder_widths: [32, 16]
    loss: dice
    unlabelled_weight: 1.0
    proposals: pieces
    confidence_weight: 10.0
    optimizer: adamw
    lr: 3.0e-3
    weight_decay: 0.05
    schedule: cosine
data:
  class_path: echo_lightning.data.datasets.echonet_dynamic.EchoNetDynamic
  init_args:
    root: phantoms:200
    labelled_fraction: 0.1
    batch_size: 4
    augment:
      rotate: 8.0
      scale: 0.1
      shift: 0.04
      gamma: 0.3
      gain: 0.2
