# GEMTrans on stenosis: wandb sweep sweeps/stenosis.yaml
# For your own data, replace gemtrans/stenosis-demo and add --data.root=DIR above ${args}.
name: stenosis
method: bayes
metric:
  name: val/balanced_accuracy
  goal: maximize
run_cap: 30
early_terminate:
  type: hyperband
  min_iter: 3
parameters:
  model.lr:
    distribution: log_uniform_values
    min: 1.0e-4
    max: 3.0e-3
  model.dropout:
    values: [0.0, 0.1, 0.2]
  data.augment.crop:
    values: [0.0, 0.3, 0.5]
program: echo-lightning
command:
  - ${env}
  - PATH=${envvar:PATH}:.venv/bin  # for `.venv/bin/wandb agent` without activation
  - ${program}
  - train
  - gemtrans/stenosis-demo
  - --no-test  # trials must not use the test split
  - --model.prototype_epochs=0  # prototypes do not affect predictions
  - --trainer.logger=WandbLogger
  - ${args}
