base: ../common/fashion_mnist.yaml
task: {target: moco, params: {version: 1, queue_size: 2048, momentum: 0.95, bn_groups: 4}}
