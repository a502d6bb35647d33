# A narrow OMNet for a folder of a few dozen meshes, which one CPU core can train.
task: omnet
model:
  target: omnet
  params: {encoder: [32, 32, 32, 128], fusion: [64, 64], decoder: [32], regressor: [256, 128, 64]}
dataloader:
  train: {target: shape_folder, params: {root: data/meshes, points: 128, pairs_per_shape: 1000}}
  val: {target: shape_folder, params: {root: data/meshes, points: 128, pairs_per_shape: 16}}
  global_batch_size: 32
solver:
  max_iterations: 3000
  optimizer: {target: adam, params: {lr: 3e-3}}
  scheduler: {target: cosine, params: {warmup_iterations: 50}}
