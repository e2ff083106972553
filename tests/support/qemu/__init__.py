"""Runs AArch64 code under qemu-user, with no cross compiler and no AArch64 Python."""
