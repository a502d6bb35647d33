base: ../self_supervised/common/digits.yaml
task: {target: odc, params: {clusters: 30, min_cluster_size: 10, dimensions: 32, hidden: 128, dropout: 0.1}}
