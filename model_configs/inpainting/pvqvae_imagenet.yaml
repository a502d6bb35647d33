# Stage one of PUT on ImageNet.
base: pvqvae_ffhq.yaml
task: {params: {short_side: 264, late_losses_from: 30000, masks: {file_range: [4000, 12000]}}}
dataloader:
  train: {params: {root: data/imagenet/train}}
  val: {params: {root: data/imagenet/val}}
  global_batch_size: 256
solver: {max_epochs: 100}
