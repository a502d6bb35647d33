# Stage two of inpainting. Train pvqvae.yaml first, and give its folder or weights as task.params.codec.
task:
  target: put
  params:
    masks: {cover: [0.3, 0.6], stroke_width: [50, 90], snap_probability: 0.1}
    rounds: 6
    top_k: 3
model:
  target: uq_transformer
  params:
    codec: {widths: [8, 16, 32], depth: 1, codes: 32}
    image_size: 32
    depth: 2
    width: 48
    heads: 3
    distance_bias: true
    hole_vector: true
dataloader:
  train: {target: digits, params: {split: train}}
  val: {target: digits, params: {split: val}}
  global_batch_size: 16
solver:
  max_iterations: 500
  eval_epochs: 3
  preview_iterations: 166
  optimizer: {target: adamw, params: {lr: 5e-3, betas: [0.9, 0.95]}}
  scheduler: {target: cosine, params: {warmup_iterations: 20}}
