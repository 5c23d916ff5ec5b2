"""The CUDA device. `compiler`, `abi` and `programs` need neither a GPU nor CuPy."""
