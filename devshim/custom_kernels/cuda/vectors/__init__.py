"""Compiles one thread's code into code for a whole block, eight threads to a vector.

GCC has already resolved the C++ and inlined every call, so the input is its listing of the kernel in RTL. `listing`
keeps that in the extension. At the first launch `rtl_reader` makes IR of it, `simplify` and `lowering` tidy that,
`divergence` finds what differs between threads, and `generator` writes C++ for the headers in csrc.
"""
