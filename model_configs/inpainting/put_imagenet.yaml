# Stage two of PUT on ImageNet. Give the run of pvqvae_imagenet.yaml as task.params.codec.
base: put_ffhq.yaml
task: {params: {short_side: 264, masks: {file_range: [4000, 12000]}}}
model: {params: {depth: 35, width: 1024}}
dataloader:
  train: {params: {root: data/imagenet/train}}
  val: {params: {root: data/imagenet/val}}
  global_batch_size: 96
solver:
  max_epochs: 150
  scheduler: {params: {warmup_iterations: 5000}}
