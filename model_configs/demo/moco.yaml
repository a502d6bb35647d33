base: ../self_supervised/common/digits.yaml
task: {target: moco, params: {queue_size: 512, momentum: 0.9, hidden: 128, bn_groups: 2}}
