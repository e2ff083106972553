"""Tile IR to target-neutral stages."""
