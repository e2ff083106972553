"""Stages to LLVM IR."""
