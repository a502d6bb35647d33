# A narrow OMNet on four made-up shapes. It is validated on new pairs of the same shapes.
task: omnet
model:
  target: omnet
  params: {iterations: 3, encoder: [32, 32, 64], fusion: [64, 32], decoder: [32], regressor: [128, 64]}
dataloader:
  train: {target: synthetic_shapes, params: {count: 4, points: 64, pairs_per_shape: 640}}
  val: {target: synthetic_shapes, params: {count: 4, points: 64, pairs_per_shape: 32}}
  global_batch_size: 32
solver:
  max_epochs: 4
  preview_iterations: 100
  optimizer: {target: adam, params: {lr: 5e-3}}
  scheduler: {target: cosine, params: {warmup_iterations: 10}}
