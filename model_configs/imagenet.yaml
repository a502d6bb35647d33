# ImageNet-1K in class folders, with the augmentation and regularisation that the modern recipes share.
task: {target: classification, params: {label_smoothing: 0.1, mixup_alpha: 0.8, cutmix_alpha: 1.0}}
dataloader:
  train:
    target: image_folder
    params:
      root: data/imagenet/train
      interpolation: bicubic
      augment:
        crop_scale: [0.08, 1]
        flip: 0.5
        rand_augment: {ops: 2, magnitude: 9, magnitude_std: 0.5}
        erase: 0.25
  val: {target: image_folder, params: {root: data/imagenet/val, interpolation: bicubic, crop_pct: 0.875}}
solver:
  max_epochs: 300
  eval_epochs: 5
  optimizer:
    target: adamw
    params: {weight_decay: 0.05}
    rules: [{max_ndim: 1, weight_decay: 0}]
