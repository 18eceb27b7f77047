"""The three ways to answer a device question."""

# As CUDA would: what is on devshim's device is on "cuda".
YES = "yes"
# As torch does: a tensor is where it really is, and a device that the program holds is what it says.
REAL = "real"
# As a machine without CUDA would, even of a device that the program holds.
NO = "no"
