"""The CUDA device. Choosing, compiling and packing kernels need neither a GPU nor CuPy."""
