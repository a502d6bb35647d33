base: ../common/fashion_mnist.yaml
task: {target: deepcluster, params: {clusters: 100, pca_dimensions: 16}}
