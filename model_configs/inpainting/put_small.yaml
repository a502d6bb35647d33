# Stage two at 64². Train pvqvae_small.yaml first, and give its folder as task.params.codec.
task: {target: put, params: {rounds: 1, top_k: 5, candidates: central, by_hole_share: true}}
model:
  target: uq_transformer
  params:
    codec: {widths: [16, 32, 64], depth: 1, codes: 128}
    image_size: 64
    depth: 3
    width: 64
    heads: 2
    distance_bias: true
    hole_vector: true
dataloader:
  train: {target: images, params: {root: data/train, augment: {crop_scale: [0.3, 1], flip: 0.5}}}
  val: {target: images, params: {root: data/val}}
  global_batch_size: 8
solver:
  max_iterations: 2500
  eval_iterations: 2500
  preview_iterations: 833
  optimizer: {target: adamw, params: {lr: 4e-3, betas: [0.9, 0.95], weight_decay: 0.01}}
  scheduler: {target: cosine, params: {warmup_iterations: 50}}
