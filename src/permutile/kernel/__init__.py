"""`@kernel`: binds a call's arguments, checks them, specialises the kernel for them and launches it."""
