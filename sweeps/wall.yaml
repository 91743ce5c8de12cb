# The infarct model's segmenter: wandb sweep sweeps/wall.yaml
# For your own data, replace mi/demo and add --data.root=DIR above ${args}.
name: wall
method: bayes
metric:
  name: val/dice_myo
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
  model.loss:
    values: [cross-entropy, dice]
  model.weight_decay:
    values: [0.0, 0.05, 0.2]
  model.frames:
    values: [1, 2, 4]
program: echo-lightning
command:
  - ${env}
  - PATH=${envvar:PATH}:.venv/bin  # for `.venv/bin/wandb agent` without activation
  - ${program}
  - train
  - mi/demo
  - --no-test  # trials must not use the test split
  - --trainer.logger=WandbLogger
  - ${args}
