# The Transporter's learning rate and attention, without labels: wandb sweep sweeps/keypoints.yaml
# For your own data, replace transporter/demo and add --data.root=DIR above ${args}.
name: keypoints
method: bayes
metric:
  name: val/reconstruction_error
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
  model.attention:
    values: [sigma, strength, none]
  model.keypoints:
    values: [10, 15, 20]
  model.cbam:
    values: [false, true]
program: echo-lightning
command:
  - ${env}
  - PATH=${envvar:PATH}:.venv/bin  # for `.venv/bin/wandb agent` without activation
  - ${program}
  - train
  - transporter/demo
  - --no-test  # trials must not use the test split
  - --trainer.logger=WandbLogger
  - ${args}
