# The published recipe with RPM-Net's crop, in which each cloud is cut along a direction of its own.
base: omnet_modelnet40.yaml
dataloader:
  train: {params: {protocol: rpmnet}}
  val: {params: {protocol: rpmnet}}
