# Four landmarks derived from CAMUS's masks, in about 10 minutes on two cores. They lie across the
# four-chamber view, so this is not the clinical measurement.
seed_everything: 0
trainer:
  max_epochs: 45
  check_val_every_n_epoch: 5
model:
  class_path: echo_lightning.papers.echoglad.EchoGLAD
  init_args:
    views: [A4C]
    size: 128
    # 350 patients are too few to train from scratch; these two settings are not in the paper.
    features: backbone
    loss: softmax
    coordinate_weight: 30.0
    node_width: 32
    layers: 2
    dropout: 0.0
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
