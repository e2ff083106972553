"""The `permutile` command."""
