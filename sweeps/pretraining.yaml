# GEMTrans's masked pretraining, judged by EF after fine-tuning: wandb sweep sweeps/pretraining.yaml
# Then run the `wandb agent` command that it prints.
# For your own data, replace gemtrans/pretrain-demo and add --data.root=DIR above ${args}.
name: pretraining
method: bayes
metric:
  name: val/ef_mae
  goal: minimize
run_cap: 30
parameters:
  model.pretrain_lr:
    distribution: log_uniform_values
    min: 1.0e-4
    max: 2.0e-3
  model.lr:
    distribution: log_uniform_values
    min: 1.0e-4
    max: 2.0e-3
  model.patch_masking:
    values: [0.5, 0.75, 0.9]
  model.frame_masking:
    values: [0.0, 0.25, 0.5]
  model.cell_size:
    values: [1, 2, 4]
program: echo-lightning
command:
  - ${env}
  - PATH=${envvar:PATH}:.venv/bin  # for `.venv/bin/wandb agent` without activation
  - ${program}
  - train
  - gemtrans/pretrain-demo
  - --no-test  # trials must not use the test split
  - --trainer.logger=WandbLogger
  - ${args}
