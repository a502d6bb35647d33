# Stage one of PUT on the natural scenes of Places2.
base: pvqvae_ffhq.yaml
task: {params: {short_side: 288, late_losses_from: 15000, masks: {file_range: [4000, 12000]}}}
dataloader:
  train: {params: {root: data/places2/train}}
  val: {params: {root: data/places2/val}}
solver: {max_epochs: 100}
