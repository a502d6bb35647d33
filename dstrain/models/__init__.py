"""Plain modules that work without the rest of dstrain."""

MODELS = {
    "convnet": "dstrain.models.convnet.ConvNet",
    "replknet": "dstrain.models.replknet.RepLKNet",
    "replknet31b": "dstrain.models.replknet.replknet31b",
    "replknet31l": "dstrain.models.replknet.replknet31l",
    "replknetxl": "dstrain.models.replknet.replknetxl",
    "pvqvae": "dstrain.models.put.codec.PatchCodec",
    "uq_transformer": "dstrain.models.put.transformer.UqTransformer",
    "omnet": "dstrain.models.omnet.OmNet",
    "regnet_supernet": "dstrain.models.supernet.networks.regnet_supernet",
    "resnet_supernet": "dstrain.models.supernet.networks.resnet_supernet",
    "subnet": "dstrain.models.supernet.networks.subnet",
}
