base: common/imagenet.yaml
task: {target: npid, params: {temperature: 0.07, negatives: 65536, momentum: 0.5}}
dataloader:
  train:
    params:
      augment:
        crop_scale: [0.2, 1]
        color_jitter: {brightness: 0.4, contrast: 0.4, saturation: 0.4, hue: 0.4}
        grey: 0.2
solver:
  sync_bn: true
  optimizer: {target: sgd, params: {lr: 0.03, momentum: 0.9, weight_decay: 1e-4}}
  scheduler: {target: step, params: {milestone_epochs: [120, 160]}}
