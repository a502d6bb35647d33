"""Data sets, their order, decoding and augmentation. Nothing is imported here, to keep start-up short."""

DATASETS: dict[str, str] = {
    "image_folder": "dstrain.data.images.folder.ImageFolder",
    "image_list": "dstrain.data.images.list_file.ImageList",
    "webdataset": "dstrain.data.images.tar.WebDataset",
    "packed": "dstrain.data.images.packed.Packed",
    "fashion_mnist": "dstrain.data.images.small.FashionMnist",
    "digits": "dstrain.data.images.small.Digits",
    "synthetic_images": "dstrain.data.images.synthetic.SyntheticImages",
    "images": "dstrain.data.images.folder.UnlabelledImages",
    "text": "dstrain.data.text.sources.TextFiles",
    "python_manual": "dstrain.data.text.sources.PythonManual",
    "modelnet40": "dstrain.data.clouds.sources.ModelNet40",
    "shape_folder": "dstrain.data.clouds.sources.ShapeFolder",
    "synthetic_shapes": "dstrain.data.clouds.sources.SyntheticShapes",
}
