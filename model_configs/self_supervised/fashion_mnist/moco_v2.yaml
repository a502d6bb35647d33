base: ../common/fashion_mnist.yaml
task: {target: moco, params: {version: 2, queue_size: 1024, momentum: 0.95, hidden: 256, bn_groups: 2}}
solver: {max_epochs: 18}
