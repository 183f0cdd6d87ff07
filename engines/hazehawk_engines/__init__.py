"""From a bundle's FP32 graphs to FP16 and INT8 graphs, and on to TensorRT engines."""
