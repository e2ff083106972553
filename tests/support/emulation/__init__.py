"""Runs the CUDA schedule on the host, and checks what a GPU would punish only sometimes."""
