# A small backbone on the first 5,000 training images of Fashion-MNIST. The labels serve only the kNN accuracy.
model: {target: convnet, params: {widths: [8, 16, 32, 64, 64, 64]}}
dataloader:
  train:
    target: fashion_mnist
    params:
      count: 5000
      interpolation: bilinear
      augment: {crop_scale: [0.5, 1], flip: 0.5, color_jitter: {brightness: 0.4, contrast: 0.4}}
  val: {target: fashion_mnist, params: {split: test}}
  global_batch_size: 128
solver:
  max_epochs: 24
  eval_epochs: 100
  optimizer: {target: adamw, params: {lr: 5e-3, weight_decay: 0.05}}
  scheduler: {target: cosine, params: {warmup_iterations: 20}}
