"""Compute shaders for quantized models, which run on the tensors' own buffers."""
