# EchoGLAD's learning rate, graph and losses: wandb sweep sweeps/landmarks.yaml
# For your own data, replace echoglad/demo and add --data.root=DIR above ${args}.
name: landmarks
method: bayes
metric:
  name: val/mpe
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
  model.graph:
    values: [full, pixels, none]
  model.layers:
    values: [1, 2, 3]
  model.supervise:
    values: [all, pixels]
  model.coordinate_weight:
    values: [1.0, 10.0, 30.0]
program: echo-lightning
command:
  - ${env}
  - PATH=${envvar:PATH}:.venv/bin  # for `.venv/bin/wandb agent` without activation
  - ${program}
  - train
  - echoglad/demo
  - --no-test  # trials must not use the test split
  - --trainer.logger=WandbLogger
  - ${args}
