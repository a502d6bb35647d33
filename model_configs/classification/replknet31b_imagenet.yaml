# RepLKNet-31B at 224², for which its authors report 83.5% top-1 (arXiv 2203.06717).
base: ../imagenet.yaml
model: {target: replknet31b, params: {drop_path_rate: 0.5}}
dataloader: {global_batch_size: 2048, micro_batch_size: 64}
solver:
  optimizer: {params: {lr: 4e-3}}
  scheduler: {target: cosine, params: {warmup_epochs: 10, min_lr: 1e-6}}
  ema: {decay: 0.9999}
  precise_bn_samples: 8192
