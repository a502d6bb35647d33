# Stage one of PUT on FFHQ at 256². data/irregular_masks holds NVIDIA's 12,000 test masks.
task:
  target: pvqvae
  params:
    short_side: 256
    masks:
      files: data/irregular_masks
      file_probability: 0.7
      file_range: [8000, 12000]
      strokes: known
      cover: [0, 0.5]
      blank_probability: 0.3
    late_losses_from: 5000
    gradient_loss_is_late: true
    perceptual: {target: "timm:vgg19.tv_in1k", normalise: false}
    revive_below: 0
model: pvqvae
dataloader:
  train: {target: images, params: {root: data/ffhq/train, augment: {flip: 0.5}}}
  val: {target: images, params: {root: data/ffhq/val}}
  global_batch_size: 128
solver:
  max_epochs: 150
  eval_epochs: 2
  optimizer: {target: adam, params: {lr: 2e-4, betas: [0, 0.9]}}
  scheduler: &schedule {target: cosine, params: {warmup_iterations: 5000, min_lr: 1e-6}}
  parts:
    discriminator:
      optimizer: {target: adam, params: {lr: 2e-5, betas: [0, 0.9]}}
      scheduler: *schedule
