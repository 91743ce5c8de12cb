# PulseHeart's learning rate, dropout and class balance: wandb sweep sweeps/ef-class.yaml
# For your own data, replace pulseheart/demo and add --data.root=DIR above ${args}.
name: ef-class
method: bayes
metric:
  name: val/roc_auc
  goal: maximize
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
    values: [0.0, 0.2, 0.5]
  model.balance:
    values: [undersample, weigh]
  model.ef_weight:
    values: [0.0, 1.0, 3.0]
program: echo-lightning
command:
  - ${env}
  - PATH=${envvar:PATH}:.venv/bin  # for `.venv/bin/wandb agent` without activation
  - ${program}
  - train
  - pulseheart/demo
  - --no-test  # trials must not use the test split
  - --trainer.logger=WandbLogger
  - ${args}
