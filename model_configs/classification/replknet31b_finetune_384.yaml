# RepLKNet-31B from 224² to 384². Give the 224² weights with --load_path.
base: replknet31b_imagenet.yaml
task: {params: {mixup_alpha: 0, cutmix_alpha: 0}}
model: {params: {drop_path_rate: 0.8}}
dataloader:
  train: {params: {size: 384}}
  val: {params: {size: 384, crop_pct: 1, crop_mode: squash}}
  global_batch_size: 1024
  micro_batch_size: 32
solver:
  max_epochs: 30
  eval_epochs: 1
  optimizer: {params: {lr: 4e-4, weight_decay: 1e-8}, layer_decay: 0.7}
  scheduler: {params: {warmup_epochs: 1}}
