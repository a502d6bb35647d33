base: ../common/fashion_mnist.yaml
task: {target: simclr, params: {hidden: 256}}
