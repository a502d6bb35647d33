# Stage two of PUT on the natural scenes of Places2. Give the run of pvqvae_places2.yaml as task.params.codec.
base: put_ffhq.yaml
task: {params: {short_side: 288, masks: {file_range: [4000, 12000], cover: [0, 0.5], snap_probability: 0.05}}}
model: {params: {depth: 35}}
dataloader:
  train: {params: {root: data/places2/train}}
  val: {params: {root: data/places2/val}}
  global_batch_size: 96
solver: {max_epochs: 200}
