"""Every public function, class and method has an example in its docstring, which gives what it shows."""

import doctest
import inspect

import numpy as np
import pytest

import permutile as pt
from permutile import language as tl

PUBLIC = {
    f"{alias}.{name}": getattr(module, name)
    for alias, module in (("pt", pt), ("tl", tl))
    for name in module.__all__
}
PUBLIC |= {
    f"{owner}.{name}": method
    for owner, thing in PUBLIC.items()
    if inspect.isclass(thing)
    for name, method in inspect.getmembers(thing, inspect.isfunction)
    if not name.startswith("_")
}
ON_A_GPU = [name for name, thing in PUBLIC.items() if 'device="cuda"' in thing.__doc__.partition(">>>")[2]]


def run_example(name):
    names = {"np": np, "pt": pt, "tl": tl, "__name__": "example"}
    test = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, 0)
    shown = "".join(example.source + example.want for example in test.examples)
    assert name.rpartition(".")[2] in shown, f"{name} needs an example that uses it"
    report = []
    failed, _ = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(
        test, out=report.append
    )
    assert not failed, "".join(report)


@pytest.mark.parametrize("name", [name for name in PUBLIC if name not in ON_A_GPU])
def test_on_the_cpu(name):
    before = pt.get_num_threads()
    try:
        run_example(name)
    finally:
        pt.set_num_threads(before)


@pytest.mark.parametrize("name", ON_A_GPU)
def test_on_a_mock_gpu(name):
    from support import mock_driver

    with mock_driver.installed():
        run_example(name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_A_GPU)
def test_on_a_gpu(name):
    run_example(name)
