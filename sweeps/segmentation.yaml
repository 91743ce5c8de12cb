# The U-Net's optimizer and augmentation: wandb sweep sweeps/segmentation.yaml
# For real data, replace unet/demo with unet/camus-cpu, and add --data.root=DIR above ${args}.
name: segmentation
method: bayes
run_cap: 20
metric:
  name: val/dice_lv
  goal: maximize
parameters:
  model.lr:
    distribution: log_uniform_values
    min: 3.0e-4
    max: 1.0e-2
  model.weight_decay:
    values: [0.01, 0.05, 0.2]
  data.augment.rotate:
    values: [0.0, 8.0, 15.0]
program: echo-lightning
command:
  - ${env}
  - PATH=${envvar:PATH}:.venv/bin  # for `.venv/bin/wandb agent` without activation
  - ${program}
  - train
  - unet/demo
  - --no-test  # a sweep never sees the test split
  - --trainer.logger=WandbLogger
  - ${args}
