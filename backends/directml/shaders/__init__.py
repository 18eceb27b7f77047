"""Compute shaders that multiply by a packed weight in one pass, on the tensors' own buffers."""
