base: ../common/fashion_mnist.yaml
task: {target: npid, params: {negatives: 2048}}
