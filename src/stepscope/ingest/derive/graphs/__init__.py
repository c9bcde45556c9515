"""Gives the kernels of replayed CUDA graphs the operators that captured them."""
