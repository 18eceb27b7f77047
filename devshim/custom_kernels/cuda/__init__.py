"""Builds a program's own CUDA C++ for the CPU.

`mirror` reads the sources, `translate` makes C++ of them, and `build` compiles that against `include/`, which stands in
for CUDA's headers. `runtime/` runs each block's threads in turns, and tries kernels for races that a GPU would hide.
"""
