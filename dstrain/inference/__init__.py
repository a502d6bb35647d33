"""Using a trained run: prediction and export to ONNX."""
