"""From checkpoints to bundles of ONNX graphs."""
