# Fine-tune an ImageNet ResNet-18 on a few thousand of your own images, one folder per class.
task: {target: classification, params: {label_smoothing: 0.1}}
model: {target: "timm:resnet18.a1_in1k", params: {pretrained: true}}
dataloader:
  train: {target: image_folder, params: {root: data/train, augment: {crop_scale: [0.3, 1], flip: 0.5}}}
  val: {target: image_folder, params: {root: data/val, size: 160}}
  global_batch_size: 32
  # Random crops magnify objects, so training may end below the size of the evaluation.
  progressive_sizes: [96, 96, 128]
solver:
  max_epochs: 3
  eval_epochs: 3
  freeze: [conv1, bn1, layer1, layer2]  # edges and textures carry over as they are
  optimizer:
    target: adamw
    params: {lr: 4e-3, weight_decay: 0.05}
    rules:
      - {match: fc, lr_scale: 3}  # the head is new
      - {max_ndim: 1, weight_decay: 0}
  scheduler: {target: cosine, params: {warmup_epochs: 0.25}}
