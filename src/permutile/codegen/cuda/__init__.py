"""The CUDA schedule."""
