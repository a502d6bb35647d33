# Give the pre-trained backbone with --load_path.
base: common/imagenet.yaml
task: linear_probe
dataloader:
  train: {params: {augment: {crop_scale: [0.08, 1]}}}
solver:
  max_epochs: 100
  eval_epochs: 1
  optimizer: {target: sgd, params: {lr: 30, momentum: 0.9}}
  scheduler: {target: step, params: {milestone_epochs: [60, 80]}}
