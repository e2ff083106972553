"""Masked loads and stores on a CPU."""

from permutile.codegen.builder import Builder
from permutile.codegen.values import I1, PTR, U8, Type, Val


def load(b: Builder, type_: Type, address: Val, mask: Val) -> Val:
    if mask.known:
        return b.load(type_, address)
    if mask.lanes == 1:  # a harmless address costs less than a branch
        return b.load(type_, b.select(mask, address, _spare(b, type_)))
    if _has_instruction(b, type_):
        return _masked_load(b, type_, address, mask)
    name = f"masked_load.{type_.suffix}.{type_.lanes}"
    if name not in b.module.functions:
        helper = b.module.function(
            name, [PTR, U8.times(type_.lanes)], type_, prefix="internal", attributes="noinline"
        )
        helper.ret(_masked_load(helper, type_, helper.arguments[0], helper.arguments[1].ne(0)))
    return b.call(name, type_, address, mask.to(U8))


def store(b: Builder, value: Val, address: Val, mask: Val) -> None:
    type_ = value.type
    if mask.lanes == 1 or mask.known:
        with b.when(mask):
            b.store(value, address)
    elif _has_instruction(b, type_):
        _masked_store(b, value, address, mask)
    else:
        name = f"masked_store.{type_.suffix}.{type_.lanes}"
        if name not in b.module.functions:
            helper = b.module.function(
                name, [type_, PTR, U8.times(type_.lanes)], prefix="internal", attributes="noinline"
            )
            _masked_store(helper, helper.arguments[0], helper.arguments[1], helper.arguments[2].ne(0))
            helper.ret()
        b.call_void(name, value, address, mask.to(U8))


def _has_instruction(b: Builder, type_: Type) -> bool:
    """Without one LLVM emits a branch a lane, which is worth having only once."""
    abilities = b.target.abilities
    return "avx512" in abilities or ("avx2" in abilities and type_.word >= 32)


def _spare(b: Builder, type_: Type) -> Val:
    name = f"zeros.{type_.nbytes}"
    b.module.globals[name] = f"@{name} = private constant [{type_.nbytes} x i8] zeroinitializer"
    return Val(b, PTR, f"@{name}")


def _masked_load(b: Builder, type_: Type, address: Val, mask: Val) -> Val:
    assert mask.type == I1.times(type_.lanes)
    name = f"llvm.masked.load.{type_.suffix}.p0"
    return b.call(name, type_, address, b.i32(1), b.per_word(mask, type_), b.constant(type_, 0))


def _masked_store(b: Builder, value: Val, address: Val, mask: Val) -> None:
    b.call_void(
        f"llvm.masked.store.{value.type.suffix}.p0", value, address, b.i32(1), b.per_word(mask, value.type)
    )
