# A small EchoGLAD that measures simulated long-axis views, in about two minutes on two cores.
seed_everything: 0
trainer:
  max_epochs: 16
  check_val_every_n_epoch: 2
model:
  class_path: echo_lightning.papers.echoglad.EchoGLAD
  init_args:
    size: 64
    node_width: 32
    channel_dropout: 0.0
    dropout: 0.0
    loss: softmax  # not in the paper; a pixel here is nearly 3 mm, too coarse to round labels to
    coordinate_weight: 30.0
    optimizer: adamw
    lr: 4.0e-3
    weight_decay: 0.05
    schedule: cosine
data:
  class_path: echo_lightning.data.datasets.unity.Unity
  init_args:
    root: phantoms:1000
    batch_size: 4
    augment:
      rotate: 4.0
      shift: 0.04
