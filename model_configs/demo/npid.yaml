base: ../self_supervised/common/digits.yaml
task: {target: npid, params: {negatives: 512}}
