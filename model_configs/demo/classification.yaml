# Handwritten digits from scikit-learn: no download, and a few seconds on a laptop.
task: {target: classification, params: {label_smoothing: 0.1}}
model: {target: convnet, params: {widths: [32, 32, 64, 64]}}
dataloader:
  train: {target: digits, params: {split: train}}
  val: {target: digits, params: {split: val}}
  global_batch_size: 64
solver:
  max_epochs: 8
  optimizer: {target: adamw, params: {lr: 5e-3, weight_decay: 0.05}}
  scheduler: {target: cosine, params: {warmup_iterations: 10}}
