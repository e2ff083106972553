"""Writes LLVM IR as text, with `with` blocks for control flow.

Equal pure instructions are emitted once while the first is in scope, so callers need not memoise.
"""

from __future__ import annotations

import sys
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from permutile.codegen.values import F32, I1, I32, I64, PTR, Type, Val, ValOrNumber, literal
from permutile.targets import Target


class Module:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.globals: dict[str, str] = {}  # declarations and variables, by name
        self.functions: dict[str, Builder] = {}

    def function(
        self,
        name: str,
        parameters: Sequence[Type | str],
        result: Type | None = None,
        *,
        prefix: str = "",
        attributes: str = "",
    ) -> Builder:
        """Starts a function. `prefix` holds its linkage or calling convention."""
        listed = ", ".join(f"{type_} %a{k}" for k, type_ in enumerate(parameters))
        # Without this width, LLVM splits 512-bit vectors in two on processors that prefer 256.
        wide = '"min-legal-vector-width"="512"' if "avx512" in self.target.abilities else ""
        builder = Builder(
            self, f"define {prefix} {result or 'void'} @{name}({listed}) nounwind {attributes} {wide}"
        )
        builder.arguments = [
            Val(builder, t, f"%a{k}") for k, t in enumerate(parameters) if isinstance(t, Type)
        ]
        self.functions[name] = builder
        return builder

    def __str__(self) -> str:
        parts = [
            f'target triple = "{self.target.triple}"',
            *self.globals.values(),
            *map(str, self.functions.values()),
        ]
        return "\n".join([*parts, "!0 = !{}", "!1 = !{i32 1}", ""])


class StackSlot:
    """A mutable local, which LLVM turns into a register."""

    def __init__(self, b: Builder, type_: Type) -> None:
        self.b, self.type, self.address = b, type_, b.stack(type_)

    def get(self) -> Val:
        return self.b.emit(self.type, f"load {self.type}, {self.address}")

    def set(self, value: ValOrNumber) -> None:
        self.b.do(f"store {self.b.coerce(value, self.type)}, {self.address}")


class Builder:
    """The body of one function."""

    def __init__(self, module: Module, header: str) -> None:
        self.module, self.target, self.header = module, module.target, header
        self.arguments: list[Val] = []
        self.memo: ChainMap[object, Val] = ChainMap()  # values that are usable here, by any key
        # The mask behind each value that was widened from one. LLVM would pack it into bytes, and unpack it.
        self.widened: dict[str, Val] = {}
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._names = 0

    def __str__(self) -> str:
        return "\n".join([self.header + " {", "entry:", *self._allocations, *self._lines, "}"])

    def name(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def do(self, instruction: str) -> None:
        self._lines.append("  " + instruction)

    def emit(self, type_: Type, instruction: str) -> Val:
        value = Val(self, type_, self.name("%v"))
        self.do(f"{value.text} = {instruction}")
        return value

    def pure(self, type_: Type, instruction: str) -> Val:
        key = (type_, instruction)
        value = self.memo.get(key)
        if value is None:
            value = self.memo[key] = self.emit(type_, instruction)
        return value

    # Constants

    def constant(self, type_: Type, number: float) -> Val:
        """`number` in every lane."""
        if type_.words > 1:
            words = [int(number) >> (type_.word * k) for k in range(type_.words)]
            return Val(self, type_, self.vector(Type("uint", type_.word), words * type_.lanes).text)
        lane = literal(type_, number)
        text = lane if type_.lanes == 1 else f"splat ({type_.times(1)} {lane})"
        if type_.kind == "float":
            return Val(self, type_, text)
        return Val(self, type_, text, int(number) % (1 << type_.bits) if type_.kind == "uint" else int(lane))

    def element(self, type_: Type, data: bytes) -> Val:
        """A scalar with exactly these bits."""
        return self.constant(Type("uint", type_.bits), int.from_bytes(data, sys.byteorder)).view(type_)

    def vector(self, element: Type, numbers: Sequence[float]) -> Val:
        if len(numbers) == 1:
            return self.constant(element, numbers[0])
        name = str(element)
        lanes = ", ".join([f"{name} {literal(element, number)}" for number in numbers])
        return Val(self, element.times(len(numbers)), f"<{lanes}>")

    def undefined(self, type_: Type) -> Val:
        return Val(self, type_, "undef")

    def table(self, name: str, element: Type, numbers: Sequence[float]) -> Val:
        """The address of constant data."""
        data = ", ".join(f"{element} {literal(element, number)}" for number in numbers)
        self.module.globals[name] = (
            f"@{name} = private constant [{len(numbers)} x {element}] [{data}], align 16"
        )
        return Val(self, PTR, f"@{name}")

    def coerce(self, value: ValOrNumber, type_: Type) -> Val:
        return self.splat(value, type_.lanes) if isinstance(value, Val) else self.constant(type_, value)

    def unify(self, x: ValOrNumber, y: ValOrNumber) -> tuple[Val, Val]:
        typed = [value for value in (x, y) if isinstance(value, Val)]
        type_ = typed[0].type.times(max(value.lanes for value in typed))
        assert typed[-1].type.times(type_.lanes) == type_, (typed[0].type, typed[-1].type)
        return self.coerce(x, type_), self.coerce(y, type_)

    # Lanes

    def shuffle(self, x: Val, y: Val | None, picks: Sequence[int]) -> Val:
        """Lanes of `x` followed by `y`, which has the same type. A pick of -1 is any value."""
        if len(picks) == x.lanes and all(pick in (lane, -1) for lane, pick in enumerate(picks)):
            return x
        words, result = x.type.words, x.type.times(len(picks))
        if words == 1 and len(picks) == 1:
            source = y if y is not None and picks[0] >= x.lanes else x
            lane = picks[0] % x.lanes
            return source if x.lanes == 1 else self.pure(result, f"extractelement {source}, i32 {lane}")
        first, second = x, self.undefined(x.type) if y is None else y
        pair = f"{first}, {second}" if x.lanes * words > 1 else self._as_vectors(first, second)
        mask = ", ".join(
            [f"i32 {p * words + k}" if p >= 0 else "i32 poison" for p in picks for k in range(words)]
        )
        shuffled = self.pure(result, f"shufflevector {pair}, <{len(picks) * words} x i32> <{mask}>")
        return self._kept_whole(shuffled) if self._resembles_widening(x, picks) else shuffled

    def _resembles_widening(self, x: Val, picks: Sequence[int]) -> bool:
        """Whether consecutive 32-bit lanes go to every other lane of an AVX-512 register.

        If the lanes between them turn out to be unused, LLVM takes this for a widening to 64 bits. If the
        upper half is unused too, LLVM 22 can narrow that to an instruction that does not exist, and abort.
        """
        if "avx512" not in self.target.abilities or x.type.bits != 32 or len(picks) <= 8:
            return False
        return len({pick - place for place, pick in enumerate(picks[::2]) if pick >= 0}) == 1

    def _kept_whole(self, value: Val) -> Val:
        """The fence costs no instruction. It only keeps LLVM from seeing which lanes are used."""
        floats = value.view(F32)
        fenced = self.intrinsic(f"llvm.arithmetic.fence.{floats.type.suffix}", floats.type, floats)
        return fenced.view(value.type)

    def _as_vectors(self, x: Val, y: Val) -> str:
        """Two scalars as the operands of a shuffle.

        LLVM can abort on either form: on a vector of one half float for a GPU, and on the pair for AVX-512.
        """
        if self.target.kind == "cuda":
            return f"{self.join([x, y])}, {self.undefined(x.type.times(2))}"
        type_ = f"<1 x {x.type}>"
        vectors = [self.pure(x.type, f"insertelement {type_} undef, {value}, i32 0") for value in (x, y)]
        return ", ".join(f"{type_} {vector.text}" for vector in vectors)

    def splat(self, value: Val, lanes: int) -> Val:
        if value.lanes == lanes:
            return value
        assert value.lanes == 1, (value.type, lanes)
        if value.known is not None:
            return self.constant(value.type.times(lanes), value.known)
        return self.shuffle(value, None, [0] * lanes)

    def lane(self, value: Val, lane: int) -> Val:
        return self.shuffle(value, None, [lane])

    def join(self, parts: Sequence[Val]) -> Val:
        """One vector of all the parts' lanes."""
        if len(parts) == 1:
            return parts[0]
        if all(part.lanes * part.type.words == 1 for part in parts):
            joined = self.undefined(parts[0].type.times(len(parts)))
            for lane, part in enumerate(parts):
                joined = self.pure(joined.type, f"insertelement {joined}, {part}, i32 {lane}")
            return joined
        half = (len(parts) + 1) // 2
        x, y = self.join(parts[:half]), self.join(parts[half:])
        lanes = max(x.lanes, y.lanes)
        picks = [*range(x.lanes), *range(lanes, lanes + y.lanes)]
        return self.shuffle(self.resize(x, lanes), self.resize(y, lanes), picks)

    def resize(self, value: Val, lanes: int) -> Val:
        """Drops the last lanes, or adds lanes of any value."""
        return self.shuffle(value, None, [lane if lane < value.lanes else -1 for lane in range(lanes)])

    def select(self, condition: Val, x: ValOrNumber, y: ValOrNumber) -> Val:
        """One of `x` and `y` must be typed."""
        x, y = self.unify(x, y)
        lanes = max(x.lanes, condition.lanes)
        x, y = self.splat(x, lanes), self.splat(y, lanes)
        if condition.known is not None:
            return x if condition.known else y
        if condition.lanes > 1:
            condition = self.per_word(condition, x.type)
        return self.pure(x.type, f"select {condition}, {x}, {y}")

    def per_word(self, mask: Val, type_: Type) -> Val:
        """A mask of elements as a mask of LLVM's lanes."""
        return self.shuffle(mask, None, [lane for lane in range(mask.lanes) for _ in range(type_.words)])

    def minimum(self, x: ValOrNumber, y: ValOrNumber) -> Val:
        x, y = self.unify(x, y)
        return self.select(x < y, x, y)

    def maximum(self, x: ValOrNumber, y: ValOrNumber) -> Val:
        x, y = self.unify(x, y)
        return self.select(x > y, x, y)

    def any(self, mask: Val) -> Val:
        return (
            mask if mask.lanes == 1 else self.intrinsic(f"llvm.vector.reduce.or.{mask.type.suffix}", I1, mask)
        )

    def every(self, conditions: Sequence[Val]) -> Val:
        result = self.constant(I1, 1)
        for condition in conditions:
            result = result & condition
        return result

    # Memory

    def stack(self, type_: Type, count: int = 1) -> Val:
        address = Val(self, PTR, self.name("%s"))
        self._allocations.append(f"  {address.text} = alloca {type_}, i32 {count}")
        return address

    def variable(self, initial: Val) -> StackSlot:
        variable = StackSlot(self, initial.type)
        variable.set(initial)
        return variable

    def load(self, type_: Type, address: Val, align: int = 1, *, invariant: bool = False) -> Val:
        return self.emit(
            type_, f"load {type_}, {address}, align {align}" + ", !invariant.load !0" * invariant
        )

    def store(self, value: Val, address: Val, align: int = 1, *, streaming: bool = False) -> None:
        self.do(f"store {value}, {address}, align {align}" + ", !nontemporal !1" * streaming)

    # Calls

    def _call(self, name: str, result: Type | None, arguments: Sequence[Val]) -> str:
        if name not in self.module.functions:
            types = ", ".join(str(argument.type) for argument in arguments)
            self.module.globals[name] = f"declare {result or 'void'} @{name}({types})"
        return f"call {result or 'void'} @{name}({', '.join(map(str, arguments))})"

    def call(self, name: str, result: Type, *arguments: Val) -> Val:
        return self.emit(result, self._call(name, result, arguments))

    def call_void(self, name: str, *arguments: Val) -> None:
        self.do(self._call(name, None, arguments))

    def intrinsic(self, name: str, result: Type, *arguments: Val) -> Val:
        """A call without side effects."""
        return self.pure(result, self._call(name, result, arguments))

    def i32(self, number: int) -> Val:
        return self.constant(I32, number)

    def i64(self, number: int) -> Val:
        return self.constant(I64, number)

    # Control flow

    def label(self, name: str) -> None:
        self._lines.append(f"{name}:")

    def jump(self, label: str) -> None:
        self.do(f"br label %{label}")

    def leave_if(self, condition: Val, label: str) -> None:
        """Goes to `label`, or else on."""
        onward = self.name("on")
        self.do(f"br {condition}, label %{label}, label %{onward}")
        self.label(onward)

    def ret(self, value: Val | None = None) -> None:
        self.do(f"ret {'void' if value is None else value}")

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Values made inside are not reused outside."""
        self.memo = self.memo.new_child()
        yield
        self.memo = self.memo.parents

    @contextmanager
    def when(self, condition: Val) -> Iterator[None]:
        if condition.known:
            yield
            return
        after = self.name("endif")
        self.leave_if(~condition, after)
        with self.scope():
            yield
        self.jump(after)
        self.label(after)

    def either(self, condition: Val, if_true: Callable[[], object], if_false: Callable[[], object]) -> None:
        """An `if` with an `else`. A condition known at compile time emits one side only."""
        if condition.known is not None:
            (if_true if condition.known else if_false)()
            return
        labels, after = (self.name("then"), self.name("else")), self.name("endif")
        self.do(f"br {condition}, label %{labels[0]}, label %{labels[1]}")
        for label, side in zip(labels, (if_true, if_false), strict=True):
            self.label(label)
            with self.scope():
                side()
            self.jump(after)
        self.label(after)

    @contextmanager
    def repeat(self) -> Iterator[str]:
        """An endless loop. Yields the label after it, for `leave_if`."""
        head, after = self.name("loop"), self.name("done")
        self.jump(head)
        self.label(head)
        with self.scope():
            yield after
        self.jump(head)
        self.label(after)

    @contextmanager
    def loop(self, start: ValOrNumber, stop: ValOrNumber, step: ValOrNumber = 1) -> Iterator[Val]:
        """Counts up from `start` while below `stop`, in their type or else int64."""
        first, end = self.unify(
            start, stop if isinstance(start, Val) or isinstance(stop, Val) else self.i64(int(stop))
        )
        stride = self.coerce(step, first.type)
        if (
            first.known is not None
            and end.known is not None
            and 0 < end.known - first.known <= (stride.known or 0)
        ):
            yield first
            return
        counter = self.variable(first)
        with self.repeat() as done:
            index = counter.get()
            self.leave_if(index >= end, done)
            yield index
            counter.set(index + stride)
