base: ../common/fashion_mnist.yaml
task: {target: moco, params: {version: 1, queue_size: 1024, momentum: 0.95, bn_groups: 2}}
solver: {max_epochs: 18}
