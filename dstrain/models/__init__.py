"""Plain modules that work without the rest of dstrain."""

MODELS = {
    "convnet": "dstrain.models.convnet.ConvNet",
    "replknet": "dstrain.models.replknet.RepLKNet",
    "replknet31b": "dstrain.models.replknet.replknet31b",
    "replknet31l": "dstrain.models.replknet.replknet31l",
    "replknetxl": "dstrain.models.replknet.replknetxl",
}
