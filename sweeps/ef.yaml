# GEMTrans's learning rate, regularization and attention losses: wandb sweep sweeps/ef.yaml
# Then run the `wandb agent` command that it prints.
# For your own data, replace gemtrans/demo and add --data.root=DIR above ${args}.
name: ef
method: bayes
metric:
  name: val/ef_mae
  goal: minimize
run_cap: 30
early_terminate:
  type: hyperband
  min_iter: 6
parameters:
  model.lr:
    distribution: log_uniform_values
    min: 1.0e-4
    max: 3.0e-3
  model.weight_decay:
    distribution: log_uniform_values
    min: 1.0e-4
    max: 1.0e-1
  model.dropout:
    values: [0.0, 0.1, 0.2]
  model.spatial_weight:
    values: [0.0, 0.01, 0.1, 1.0]
  model.temporal_weight:
    values: [0.0, 0.001, 0.01, 0.1]
  data.batch_size:
    values: [4, 8, 16]
program: echo-lightning
command:
  - ${env}
  - PATH=${envvar:PATH}:.venv/bin  # for `.venv/bin/wandb agent` without activation
  - ${program}
  - train
  - gemtrans/demo
  - --no-test  # trials must not use the test split
  - --trainer.logger=WandbLogger
  - ${args}
