# The published recipe: twice-sampled ModelNet40, PRNet's crop and noise. The batch is that of the published results.
# `root` may also hold the h5 files, which are once-sampled, or the original OFF meshes.
task: omnet
model: omnet
dataloader:
  train: {target: modelnet40, params: {root: data/modelnet_ts, split: train, protocol: prnet, noise: 0.01}}
  val: {target: modelnet40, params: {root: data/modelnet_ts, split: val, protocol: prnet, noise: 0.01}}
  global_batch_size: 64
solver:
  max_epochs: 10000
  eval_epochs: 5
  save_iterations: 2000
  optimizer: {target: adam, params: {lr: 1e-4}}
