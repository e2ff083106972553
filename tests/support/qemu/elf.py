"""Just enough of a linker for one AArch64 object file from LLVM."""

import struct
from typing import NamedTuple

_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_SYMBOL_TABLE, _RELOCATIONS, _NO_BYTES = 2, 4, 8  # kinds of section
_IN_MEMORY = 2  # a section's flag

# The relocations of the large code model.
_ABSOLUTE_64, _BRANCHES = 257, (282, 283)
_QUARTERS = {264: 0, 266: 16, 268: 32, 269: 48}  # which 16 bits of an address a movz or movk takes


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    align: int
    entry_size: int


def link(code: bytes, base: int, imports: dict[str, int]) -> tuple[bytes, dict[str, int]]:
    """The memory image of an object file at `base`, and its symbols' addresses."""
    header = _HEADER.unpack_from(code)
    table, count = header[6], header[12]
    sections = [_Section(*row) for row in struct.iter_unpack("<IIQQQQIIQQ", code[table : table + 64 * count])]
    contents = [
        bytes(s.size) if s.kind == _NO_BYTES else code[s.offset : s.offset + s.size] for s in sections
    ]

    image, starts = bytearray(), {}
    for number, section in enumerate(sections):
        if section.flags & _IN_MEMORY:
            image += bytes(-(base + len(image)) % max(section.align, 1))
            starts[number] = base + len(image)
            image += contents[number]

    (symbols,) = (number for number, section in enumerate(sections) if section.kind == _SYMBOL_TABLE)
    strings, named = contents[sections[symbols].link], []
    for start, _, _, number, offset, _ in struct.iter_unpack("<IBBHQQ", contents[symbols]):
        name = strings[start : strings.index(0, start)].decode()
        assert number or not name or name in imports, f"the code calls {name}, which is not there"
        named.append((name, starts.get(number, 0) + offset if number else imports.get(name)))

    for section, entries in zip(sections, contents, strict=True):
        if section.kind == _RELOCATIONS and section.info in starts:
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", entries):
                place = starts[section.info] + offset
                _relocate(image, place - base, kind, named[symbol][1] + addend, place)
    return bytes(image), dict(named)


def _relocate(image, offset, kind, address, place):
    if kind == _ABSOLUTE_64:
        struct.pack_into("<Q", image, offset, address)
        return
    bits = (
        ((address - place) >> 2) % 2**26 if kind in _BRANCHES else (address >> _QUARTERS[kind]) % 2**16 << 5
    )
    struct.pack_into("<I", image, offset, struct.unpack_from("<I", image, offset)[0] | bits)


def executable(image: bytes, base: int, entry: int, size: int) -> bytes:
    """A static program of one writable, executable segment: `image` at `base`, then zeros up to `size`."""
    identity, offset = b"\x7fELF\x02\x01\x01", 2**16  # 64 bits, little-endian; AArch64's largest page
    header = _HEADER.pack(
        identity, 2, 183, 1, entry, _HEADER.size, 0, 0, _HEADER.size, _SEGMENT.size, 1, 0, 0, 0
    )
    segment = _SEGMENT.pack(1, 7, offset, base, base, len(image), size, offset)
    return (header + segment).ljust(offset, b"\0") + image
