# Stage one at 64², on a few thousand photographs of your own, in minutes on a CPU. put_small.yaml is stage two.
task:
  target: pvqvae
  params:
    late_losses_from: 700
    loss_weights: {adversarial: 0.02}
    discriminator_widths: [16, 32, 64]
    codebook_decay: 0.9
model: {target: pvqvae, params: {widths: [16, 32, 64], depth: 1, codes: 128}}
dataloader:
  train: {target: images, params: {root: data/train, size: 64, augment: {crop_scale: [0.3, 1], flip: 0.5}}}
  val: {target: images, params: {root: data/val, size: 64}}
  global_batch_size: 8
solver:
  max_iterations: 1000
  eval_iterations: 500
  preview_iterations: 333
  optimizer: {target: adam, params: {lr: 2e-3, betas: [0.8, 0.95]}}
  scheduler: {target: cosine, params: {warmup_iterations: 30}}
  parts:
    discriminator:
      optimizer: {target: adam, params: {lr: 2e-4, betas: [0, 0.9]}}
