base: common/imagenet.yaml
task: {target: simclr, params: {temperature: 0.1}}
dataloader:
  train:
    params:
      augment:
        crop_scale: [0.08, 1]
        color_jitter: {brightness: 0.8, contrast: 0.8, saturation: 0.8, hue: 0.2, probability: 0.8}
        grey: 0.2
        blur: {probability: 0.5, sigma: [0.1, 2]}
solver:
  sync_bn: true
  optimizer: {target: lars, params: {lr: 0.3, momentum: 0.9, weight_decay: 1e-6}}
  scheduler: {target: cosine, params: {warmup_epochs: 10, warmup_start_factor: 1e-4}}
