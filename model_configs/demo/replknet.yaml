# A tiny RepLKNet on scikit-learn's digits, enlarged to 32².
base: classification.yaml
model:
  target: replknet
  params: {widths: [32, 64], depths: [1, 1], kernels: [13, 7]}
dataloader:
  train: {params: {size: 32}}
  val: {params: {size: 32}}
