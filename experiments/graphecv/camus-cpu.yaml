# Cavity segmentation and biplane EF on CAMUS: about 15 minutes on two cores at any label fraction.
seed_everything: 0
trainer:
  max_epochs: 68
  check_val_every_n_epoch: 4
model:
  class_path: echo_lightning.papers.graphecv.GraphECV
  init_args:
    views: [A2C, A4C]
    size: 128
    frames: 1  # so that a batch has more patients
    segmenter: unet
    loss: dice
    neighbours: true
    unlabelled_weight: 1.0
    poses: true
    proposals: pieces
    confidence_weight: 10.0
    max_nodes: 8000  # more nodes are slower, and the graph does not improve this segmenter
    ef_frames: labelled  # a sequence is half a beat
    optimizer: adamw
    lr: 2.0e-3
    weight_decay: 0.2
    schedule: cosine
data:
  class_path: echo_lightning.data.datasets.camus.Camus
  init_args:
    batch_size: 4
    augment:
      rotate: 8.0
      scale: 0.1
      shift: 0.04
      gamma: 0.3
      gain: 0.2
