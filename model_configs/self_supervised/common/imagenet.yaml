# ResNet-50 on ImageNet-1K, as the published recipes share it. The labels serve only the kNN accuracy.
model: {target: "timm:resnet50", params: {zero_init_last: false}}
dataloader:
  train:
    target: image_folder
    params: {root: data/imagenet/train, crop_pct: 0.875, interpolation: bilinear, augment: {flip: 0.5}}
  val: {target: image_folder, params: {root: data/imagenet/val, crop_pct: 0.875, interpolation: bilinear}}
  global_batch_size: 256
solver:
  max_epochs: 200
  eval_epochs: 10
