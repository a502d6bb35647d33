# RepLKNet-31L, pre-trained on ImageNet-22K. With model.target replknetxl it trains the XL size.
base: replknet31b_imagenet.yaml
model: {target: replknet31l, params: {drop_path_rate: 0.1}}
dataloader:
  train: {params: {root: data/imagenet22k/train}}
  val: {params: {root: data/imagenet22k/val}}
  global_batch_size: 4096
  micro_batch_size: 32
solver:
  max_epochs: 90
  scheduler: {params: {warmup_epochs: 5}}
