# EchoGNN's learning rate and the paper's ablations: wandb sweep sweeps/ef-echognn.yaml
# For your own data, replace echognn/demo and add --data.root=DIR above ${args}.
name: ef-echognn
method: bayes
metric:
  name: val/ef_mae
  goal: minimize
run_cap: 30
early_terminate:
  type: hyperband
  min_iter: 3
parameters:
  model.lr:
    distribution: log_uniform_values
    min: 3.0e-4
    max: 1.0e-2
  model.dropout:
    values: [0.0, 0.1, 0.5]
  model.class_weight:
    values: [0.0, 0.001, 0.01]
  model.pretrain_epochs:
    values: [0, 8]
  data.augment.zoom:
    values: [0.0, 0.5]
program: echo-lightning
command:
  - ${env}
  - PATH=${envvar:PATH}:.venv/bin  # for `.venv/bin/wandb agent` without activation
  - ${program}
  - train
  - echognn/demo
  - --no-test  # trials must not use the test split
  - --trainer.logger=WandbLogger
  - ${args}
