# Stage two of PUT on FFHQ at 256². Give the run of pvqvae_ffhq.yaml as task.params.codec.
task:
  target: put
  params:
    short_side: 256
    masks:
      files: data/irregular_masks
      file_probability: 0.8
      file_range: [6666, 12000]
      strokes: known
      cover: [0.3, 0.6]
      snap_probability: 0.1
    val_masks: {files: data/irregular_masks, file_range: [4000, 12000]}  # holes of 20 to 60%
    by_hole_share: true
model: {target: uq_transformer, params: {depth: 30, width: 512, heads: 8}}
dataloader:
  train: {target: images, params: {root: data/ffhq/train, augment: {flip: 0.5}}}
  val: {target: images, params: {root: data/ffhq/val}}
  global_batch_size: 48
solver:
  max_epochs: 250
  eval_epochs: 10
  optimizer:
    target: adamw
    params: {lr: 3e-4, betas: [0.9, 0.95], weight_decay: 0.01}
    rules: [{max_ndim: 1, weight_decay: 0}, {match: position, weight_decay: 0}]
  scheduler: {target: cosine, params: {warmup_iterations: 2000, min_lr: 1e-5}}
