"""The guest's own program. It reads a function and seven arguments, calls it, and writes the result."""

import struct

from permutile.codegen.builder import Module
from permutile.codegen.values import I8, I32, I64, PTR
from permutile.runtime import llvm
from support.qemu.elf import link

# system_call(six arguments, number) is `mov x8, x6; svc 0; ret`. llvmlite assembles for the host alone.
_SYSTEM_CALL = struct.pack("<3I", 0xAA0603E8, 0xD4000001, 0xD65F03C0)
_READ, _WRITE, _EXIT = 63, 64, 93


def server_image(target, base):
    """The program's memory from `base` on, and its symbols: `serve`, and what LLVM's code may call."""
    module = Module(target)
    _serve(module.function("serve", []))
    _memset(module.function("memset", [PTR, I32, I64], PTR))
    for name in ("memcpy", "memmove"):
        _memmove(module.function(name, [PTR, PTR, I64], PTR))
    code = llvm.machine_code(str(module), target)
    image, symbols = link(code, base + len(_SYSTEM_CALL), {"system_call": base})
    return _SYSTEM_CALL + image, symbols


def _serve(b):
    def system_call(number, *arguments):
        padded = (*arguments, *[0] * (6 - len(arguments)), number)
        return b.call("system_call", I64, *(b.coerce(argument, I64) for argument in padded))

    message = b.stack(I64, 8)
    with b.repeat() as done:
        b.leave_if(system_call(_READ, 0, message.to(I64), 64).ne(64), done)
        arguments = ", ".join(str(b.load(I64, message + 8 * k)) for k in range(1, 8))
        b.store(b.emit(I64, f"call i64 {b.load(PTR, message).text}({arguments})"), message)
        system_call(_WRITE, 1, message.to(I64), 8)
    system_call(_EXIT)
    b.ret()


def _memset(b):
    target, byte, count = b.arguments
    with b.loop(0, count) as offset:
        b.store(byte.to(I8), target + offset)
    b.ret(target)


def _memmove(b):
    target, source, count = b.arguments
    with b.loop(0, count) as turn:
        offset = b.select(target.to(I64) > source.to(I64), count - 1 - turn, turn)
        b.store(b.load(I8, source + offset), target + offset)
    b.ret(target)
