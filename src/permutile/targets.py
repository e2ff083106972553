"""A machine, described as data. Finding out which one we run on is the runtime's job."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

LINE = 64  # bytes in a line of a CPU's caches
FETCH_NOTE = "// bytes fetched for each load: "  # code generation leaves it in PTX, for `runtime/ptx.py`

_INTEL_SERVERS = (
    "skylake-avx512",
    "cascadelake",
    "cooperlake",
    "icelake-server",
    "sapphirerapids",
    "emeraldrapids",
    "graniterapids",
)

Ability: TypeAlias = Literal[
    "sse2",
    "ssse3",
    "sse4.1",
    "avx2",
    "avx512",  # F, BW, DQ and VL together
    "avx512vbmi",
    "f16c",
    "fma",
    "neon",
    "ptx",  # NVVM intrinsics may be called
]


@dataclass(frozen=True)
class Target:
    schedule: Literal["cpu", "cuda"]
    triple: str
    name: str  # LLVM's name for the processor: "znver5", "x86-64-v3", "sm_90"
    features: str  # LLVM's feature string
    abilities: frozenset[Ability]

    @property
    def vector_bytes(self) -> int:
        """The widest load or store of one thread."""
        if self.schedule == "cuda":
            return 16
        return 64 if "avx512" in self.abilities else 32 if "avx2" in self.abilities else 16

    @property
    def has_deep_miss_queue(self) -> bool:
        """Whether L1 can wait for a hundred lines at once. Most cores manage 10 to 24."""
        return self.name == "znver5"

    @property
    def has_scarce_miss_buffers(self) -> bool:
        """Whether hits in L2 wait behind memory for L1's few miss buffers, as on Intel's servers."""
        return self.name in _INTEL_SERVERS

    @property
    def capability(self) -> int:
        """The compute capability, as in 90 for sm_90; 0 where the code is not PTX."""
        return int(self.name.removeprefix("sm_")) if "ptx" in self.abilities else 0


def cuda_target(capability: int) -> Target:
    return Target("cuda", "nvptx64-nvidia-cuda", f"sm_{capability}", "", frozenset({"ptx", "fma"}))
