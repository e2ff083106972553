"""`@kernel`: binds a call's arguments, checks them, specialises the kernel for them and launches it."""

from permutile.kernel.arguments import Output
from permutile.kernel.compiled import CompiledKernel
from permutile.kernel.decorator import Kernel, kernel
from permutile.kernel.partitions import Partition, partition
from permutile.runtime.launch import Launch

__all__ = ["CompiledKernel", "Kernel", "Launch", "Output", "Partition", "kernel", "partition"]
