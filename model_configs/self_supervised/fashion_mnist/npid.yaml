base: ../common/fashion_mnist.yaml
task: {target: npid, params: {negatives: 1024, dimensions: 32}}
solver: {max_epochs: 36, optimizer: {params: {lr: 3e-3}}}
