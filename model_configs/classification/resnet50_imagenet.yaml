# ResNet-50 with the classic recipe: 90 epochs of SGD, with crops and flips only.
base: ../imagenet.yaml
task: {params: {label_smoothing: 0, mixup_alpha: 0, cutmix_alpha: 0}}
model: {target: "timm:resnet50"}
dataloader:
  train: {params: {augment: {rand_augment: null, erase: 0}}}
  global_batch_size: 256
solver:
  max_epochs: 90
  optimizer: {target: sgd, params: {lr: 0.1, momentum: 0.9, weight_decay: 1e-4}, rules: []}
  scheduler: {target: step, params: {milestone_epochs: [30, 60]}}
