"""Names of a package that are imported on first use, so that `import permutile` loads no compiler."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def importer(namespace: dict[str, Any], homes: Mapping[str, Sequence[str]]) -> Callable[[str], Any]:
    """A `__getattr__` for the package with that namespace. `homes` lists each submodule's names."""
    package = namespace["__name__"]
    home_of = {name: home for home, names in homes.items() for name in names}

    def load(name: str) -> Any:
        if name in homes:
            return importlib.import_module(f"{package}.{name}")
        if name not in home_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        namespace[name] = value = getattr(importlib.import_module(f"{package}.{home_of[name]}"), name)
        return value

    return load
