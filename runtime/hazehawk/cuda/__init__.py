"""The cascade on NVIDIA GPUs: streams, CUDA graphs and kernels, shared by every GPU backend."""
