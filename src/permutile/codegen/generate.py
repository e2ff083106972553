"""From a variant to LLVM text."""

from permutile.codegen.builder import Module
from permutile.codegen.cpu.kernel import cpu_kernel
from permutile.codegen.cuda.intrinsics import Intrinsics
from permutile.codegen.cuda.kernel import cuda_kernel
from permutile.lower import boxes, orders, tiling
from permutile.lower import stages as s
from permutile.lower.launch import Schedule
from permutile.lower.lowering import lower
from permutile.lower.variant import Variant


def generate(variant: Variant, intrinsics: type[Intrinsics] = Intrinsics) -> tuple[str, Schedule]:
    target = variant.target
    body, divisible, buffer_bytes = lower(variant)
    s.replace_stages(body, lambda stage: [boxes.merged(stage)])
    parts = boxes.divide(body, lambda stage: tiling.choose_block(stage, target), spread=divisible)
    s.replace_stages(body, lambda stage: [orders.with_reorders(stage)])
    module = Module(target)
    if target.schedule == "cuda":
        schedule = cuda_kernel(module, variant, body, parts.number, buffer_bytes, intrinsics)
    else:
        schedule = cpu_kernel(module, variant, body, parts, buffer_bytes)
    return str(module), schedule
