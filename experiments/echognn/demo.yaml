# A small EchoGNN that learns EF, and where beats begin and end, from simulated hearts in about
# two minutes on two cores.
seed_everything: 0
trainer:
  max_epochs: 24
  check_val_every_n_epoch: 2
model:
  class_path: echo_lightning.papers.echognn.EchoGNN
  init_args:
    size: 48
    frames: 16
    stride: 3
    widths: [8, 16, 32]
    embedding_width: 64
    attention_width: 32
    graph_widths: [64, 32]
    channel_dropout: 0.0
    dropout: 0.0
    pretrain_epochs: 8
    pretrain_lr: 3.0e-3
    # Not in the paper, whose frame weights stop matching ED and ES under the EF loss alone.
    marks: systole
    marking_weight: 0.05
    optimizer: adamw
    lr: 3.0e-3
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
