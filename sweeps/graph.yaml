# GraphECV's k, ε and α, over the paper's grid: wandb sweep sweeps/graph.yaml
# The graph has no trained weights, so all trials can use one segmenter. To use that of a
# finished run, replace graphecv/demo with RUN/config.yaml, and add
# --init-from=RUN/checkpoints/best.ckpt and --trainer.max_epochs=0 above ${args}.
# If every study is traced, ε matters only when α is 2.
name: graph
method: grid
metric:
  name: val/dice_lv_graph  # val/dice_lv scores the segmenter whenever the graph is worse
  goal: maximize
parameters:
  model.k:
    values: [5, 10, 20, 30]
  model.epsilon:
    values: [0.1, 0.2, 10.0, 20.0]
  model.alpha:
    values: [1, 2]
program: echo-lightning
command:
  - ${env}
  - PATH=${envvar:PATH}:.venv/bin  # for `.venv/bin/wandb agent` without activation
  - ${program}
  - train
  - graphecv/demo
  - --no-test  # trials must not use the test split
  - --trainer.logger=WandbLogger
  - ${args}
