seed: 0
output: fsdp_output  # the ranks' logs, checkpoints, wandb's files and the final weights

model:
  tokens: 32
  width: 64
  layers: 1

data:
  samples: 192
  context: 8
  batch_size: 16  # for each rank

training:
  epochs: 4
  learning_rate: 0.004
  clip_norm: 1.0
  log_every: 6
  save_every: 6

wandb:  # arguments of wandb.init
  project: fsdp-from-yaml
  mode: offline
