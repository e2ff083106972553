"""`python -m permutile` is the `permutile` command."""

from permutile.cli.main import main

main()
