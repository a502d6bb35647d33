# A small RetinaNet that finds coloured rectangles. Its targets are in detector.py, so run it from this folder.
task: detector.Detection
model: detector.small_retinanet
dataloader:
  train: {target: detector.Rectangles, params: {count: 800}}
  val: {target: detector.Rectangles, params: {count: 100, seed: 1}}
  global_batch_size: 8
solver:
  max_epochs: 2
  optimizer: {target: adamw, params: {lr: 2e-3}}
  scheduler: {target: cosine, params: {warmup_iterations: 20}}
  clip_grad_norm: 1
