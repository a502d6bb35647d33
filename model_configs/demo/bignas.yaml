# A small RegNet space on scikit-learn's digits. docs/supernet.md goes through its six phases.
base: classification.yaml
task:
  target: bignas
  params:
    calibration: {samples: 512}
    search: {count: 48, budget: 500K}
model:
  target: regnet_supernet
  params:
    space:
      size: [6, 8]
      stem: {width: 16, stride: 1}
      stages:
        - {depth: [1, 2], width: [16, 24, 32], expansion: [1, 2], group_width: 8, stride: 1}
        - {depth: [1, 2], width: [32, 48, 64], kernel: [3, 5], group_width: 8}
solver:
  max_epochs: 6
  optimizer: {params: {lr: 1e-2}}
