base: common/imagenet.yaml
task: {target: odc, params: {clusters: 10000, min_cluster_size: 20, centroid_interval: 10}}
dataloader:
  train:
    params:
      augment:
        crop_scale: [0.08, 1]
        rotate: 2
        color_jitter: {brightness: 0.4, contrast: 0.4, saturation: 1.0, hue: 0.5}
        grey: 0.2
  global_batch_size: 512
solver:
  max_epochs: 440
  sync_bn: true
  optimizer:
    target: sgd
    params: {lr: 0.06, momentum: 0.9, weight_decay: 1e-5}
    rules: [{match: head, lr_scale: 0.1}]  # with momentum 0.9, the steady step of the published head, which has none
  scheduler: {target: step, params: {milestone_epochs: [400], gamma: 0.4}}
