base: ../common/fashion_mnist.yaml
task: {target: odc, params: {clusters: 100, min_cluster_size: 5, dimensions: 64, hidden: 256, dropout: 0}}
