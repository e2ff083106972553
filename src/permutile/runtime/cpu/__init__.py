"""Runs kernels on the host's threads."""
