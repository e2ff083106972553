"""The benchmark: every case is timed against a plain copy of as many bytes, and checked."""
