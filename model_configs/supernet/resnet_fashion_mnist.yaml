# A space of 288 small ResNets on Fashion-MNIST, sized for a laptop's CPU.
task:
  target: bignas
  params:
    search: {count: 64, budget: 2.5M}
model:
  target: resnet_supernet
  params:
    space:
      size: [24, 28]
      stem: {width: [8, 16], stride: 1}
      stages:
        - {depth: 1, width: [16, 24]}
        - {depth: [1, 2], width: [24, 32, 40]}
        - {depth: [1, 2], width: [32, 48, 64]}
dataloader:
  train: {target: fashion_mnist, params: {split: train}}
  val: {target: fashion_mnist, params: {split: test}}
  global_batch_size: 128
solver:
  max_epochs: 3
  optimizer: {target: adamw, params: {lr: 8e-3, weight_decay: 0.05}, rules: [{max_ndim: 1, weight_decay: 0}]}
  scheduler: {target: cosine, params: {warmup_iterations: 50}}
