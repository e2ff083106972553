"""Naming a processor never aborts, prints, or yields instructions that this machine lacks."""

import dataclasses
import platform

import pytest

import permutile as pt
from permutile.runtime import host, llvm

x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 host")

SSE4 = {"sse2", "ssse3", "sse4.1"}
AVX2 = SSE4 | {"avx2", "f16c", "fma"}


@pytest.mark.parametrize(
    ("name", "abilities"),
    [
        ("x86-64", {"sse2"}),
        ("i386", {"sse2"}),
        ("x86-64-v2", SSE4),
        ("sandybridge", SSE4),
        ("x86-64-v3", AVX2),
        ("knl", AVX2),
        ("skylake-avx512", AVX2 | {"avx512"}),
        ("znver4", AVX2 | {"avx512", "avx512vbmi"}),
        ("neoverse-n1", {"neon", "fma"}),
        ("sm_120", {"ptx", "fma"}),
    ],
)
def test_a_name_gives_its_abilities(name, abilities):
    assert host.named_target(name).abilities == abilities


@pytest.mark.parametrize("name", ["pentium9", "help", "sm_91", "sm_20", "", "a\0b", "x86-64,+avx2", 90])
def test_an_unknown_target_is_refused_quietly(name, capfd):
    with pytest.raises(pt.ArgumentError, match="target"):
        host.named_target(name)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", ["pentium9", "sm_90"])
def test_an_unknown_cpu_in_the_environment_is_refused(name, monkeypatch):
    monkeypatch.setenv("PERMUTILE_CPU", name)
    with pytest.raises(pt.ArgumentError, match=f"PERMUTILE_CPU is '{name}'"):
        host.host_target()


@x86_only
def test_a_cpu_beyond_this_one_is_refused_or_cut_down(monkeypatch):
    older = dataclasses.replace(host.named_target("nehalem"), features="+sse4.1,-sse4a,-avx2")
    monkeypatch.setattr(host, "_native_target", lambda: older)
    restrict = host._restricted_target.__wrapped__
    with pytest.raises(pt.ArgumentError, match="lacks its avx2"):
        restrict("haswell")
    assert "-sse4a" in restrict("btver1").features.split(",")


def test_ptx_is_of_a_version_that_every_cuda_12_driver_reads():
    text = 'target triple = "nvptx64-nvidia-cuda"\ndefine ptx_kernel void @k() { ret void }'
    for name in ("sm_50", "sm_75", "sm_89", "sm_90"):
        assert ".version 8.0\n" in llvm.assembly(text, host.named_target(name))


def test_no_message_of_llvm_reaches_the_user(capfd):
    target = host.host_target()
    with pytest.raises(pt.CompileError, match="fault in permutile") as caught:
        llvm.machine_code("nonsense", target)
    assert "nonsense" not in str(caught.value)
    code = llvm.machine_code(
        "declare void @absent()\ndefine void @f() { call void @absent()\nret void }", target
    )
    with pytest.raises(pt.CompileError, match="fault in permutile"):
        llvm.Library(code, ["f"])
    assert capfd.readouterr() == ("", "")
