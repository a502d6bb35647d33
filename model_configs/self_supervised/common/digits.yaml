# scikit-learn's handwritten digits: no download, and seconds on a laptop. The labels serve only the kNN accuracy.
model: {target: convnet, params: {widths: [16, 32, 32, 64]}}
dataloader:
  train: {target: digits, params: {interpolation: bilinear, augment: {crop_scale: [0.6, 1], color_jitter: 0.3}}}
  val: {target: digits, params: {split: val}}
  global_batch_size: 64
solver:
  max_epochs: 12
  optimizer: {target: adamw, params: {lr: 5e-3, weight_decay: 0.05}}
  scheduler: {target: cosine, params: {warmup_iterations: 10}}
