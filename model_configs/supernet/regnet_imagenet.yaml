# United-Perception's space of 11,340 RegNets around RegNetX-800MF, with its recipe: each update trains one subnet.
base: ../imagenet.yaml
task:
  target: bignas
  params:
    label_smoothing: 0.1
    sandwich: {per_update: 1}
    search: {budget: 800M}
model:
  target: regnet_supernet
  params:
    num_classes: 1000
    zero_residuals: false
    space:
      size: 224
      stem: {width: 32}
      stages:
        - {depth: 1, width: {min: 48, max: 80, step: 16}}
        - {depth: {min: 2, max: 4}, width: {min: 96, max: 160, step: 32}}
        - {depth: {min: 5, max: 9}, width: {min: 224, max: 320, step: 32}}
        - {depth: {min: 4, max: 6}, width: {min: 576, max: 768, step: 32}}
dataloader:
  train: {params: {augment: {rand_augment: null, erase: 0}}}
  global_batch_size: 256
solver:
  max_epochs: 300
  optimizer: {target: sgd, params: {lr: 0.32, momentum: 0.9, weight_decay: 1e-4}, rules: []}
  scheduler: {target: step, params: {warmup_epochs: 1, milestone_epochs: [210, 270]}}
