"""What the tests share: devices, guarded memory, and two more ways to run compiled code."""
