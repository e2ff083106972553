"""The tile IR: its operations, printer and verifier, and the proofs made about it."""
