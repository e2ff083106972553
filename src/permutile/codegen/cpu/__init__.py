"""The CPU schedule."""
