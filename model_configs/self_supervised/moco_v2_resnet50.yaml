base: common/imagenet.yaml
task: {target: moco, params: {version: 2, temperature: 0.2, queue_size: 65536, momentum: 0.999}}
dataloader:
  train:
    params:
      augment:
        crop_scale: [0.2, 1]
        color_jitter: {brightness: 0.4, contrast: 0.4, saturation: 0.4, hue: 0.1, probability: 0.8}
        grey: 0.2
        blur: {probability: 0.5, sigma: [0.1, 2]}
solver:
  optimizer: {target: sgd, params: {lr: 0.03, momentum: 0.9, weight_decay: 1e-4}}
  scheduler: cosine
