# The video ResNet's learning rate, backbone and augmentation: wandb sweep sweeps/ef-r2plus1d.yaml
# For your own data, replace r2plus1d/demo and add --data.root=DIR above ${args}.
name: ef-r2plus1d
method: bayes
metric:
  name: val/ef_mae
  goal: minimize
run_cap: 30
early_terminate:
  type: hyperband
  min_iter: 2
parameters:
  model.lr:
    distribution: log_uniform_values
    min: 1.0e-3
    max: 3.0e-2
  model.backbone:
    values: [r2plus1d_18, r3d_18, mc3_18]
  model.stride:
    values: [4, 5, 6]
  data.augment.shift:
    values: [0.0, 0.05, 0.107]
program: echo-lightning
command:
  - ${env}
  - PATH=${envvar:PATH}:.venv/bin  # for `.venv/bin/wandb agent` without activation
  - ${program}
  - train
  - r2plus1d/demo
  - --no-test  # a sweep never evaluates the test split
  - --trainer.logger=WandbLogger
  - ${args}
