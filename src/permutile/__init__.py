"""Rearrange any tensor at the speed of a memory copy, on CPUs and NVIDIA GPUs."""
