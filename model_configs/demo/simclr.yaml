base: ../self_supervised/common/digits.yaml
task: {target: simclr, params: {hidden: 128}}
