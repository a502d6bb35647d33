base: ../common/fashion_mnist.yaml
task: {target: simclr, params: {temperature: 0.2, hidden: 256}}
solver: {max_epochs: 14}
