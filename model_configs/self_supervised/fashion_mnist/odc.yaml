base: ../common/fashion_mnist.yaml
task: {target: odc, params: {clusters: 100, dimensions: 64, hidden: 256, dropout: 0.1}}
