# Stage one of inpainting: a tiny patch codec on scikit-learn's digits, enlarged to 32². put.yaml is stage two.
task:
  target: pvqvae
  params:
    masks: {cover: [0.3, 0.6], stroke_width: [50, 90], blank_probability: 0.3}
    late_losses_from: 150
    loss_weights: {adversarial: 0.01}
    discriminator_widths: [8, 16, 32]
    codebook_decay: 0.9
model: {target: pvqvae, params: {widths: [8, 16, 32], depth: 1, codes: 32}}
dataloader:
  train: {target: digits, params: {split: train, size: 32}}
  val: {target: digits, params: {split: val, size: 32}}
  global_batch_size: 16
solver:
  max_iterations: 200
  eval_iterations: 100
  preview_iterations: 199
  optimizer: {target: adam, params: {lr: 4e-3, betas: [0.8, 0.95]}}
  scheduler: {target: cosine, params: {warmup_iterations: 20}}
  parts:
    discriminator:
      optimizer: {target: adam, params: {lr: 4e-4, betas: [0, 0.9]}}
