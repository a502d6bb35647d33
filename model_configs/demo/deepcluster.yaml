base: ../self_supervised/common/digits.yaml
task: {target: deepcluster, params: {clusters: 30, pca_dimensions: 16}}
