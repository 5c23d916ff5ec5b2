"""The CUDA device. `compiler`, `abi`, `programs` and `schedule` need neither a GPU nor CuPy."""
