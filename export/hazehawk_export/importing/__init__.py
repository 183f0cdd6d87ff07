"""Importing other people's ONNX detectors. Nothing here needs PyTorch."""
