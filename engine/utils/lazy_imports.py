"""Lazy re-exports, derived from a module's import statements so that no name is listed again."""

import ast
import importlib
import inspect
import sys
from collections.abc import Callable


def create_lazy_exports(
    module_name: str,
) -> tuple[Callable[[str], object], Callable[[], list[str]], list[str]]:
    """Return `__getattr__`, `__dir__` and `__all__` for a module that is being imported.

    The exports are the module's `from package import name as name` statements, which type checkers also
    treat as exports. Those under `if TYPE_CHECKING:` are imported on first access. `lazy_loader` does this
    with a stub file, but import-linter does not read stubs.
    """
    module = sys.modules[module_name]
    defining_modules = {
        alias.name: node.module
        for node in ast.walk(ast.parse(inspect.getsource(module)))
        if isinstance(node, ast.ImportFrom) and node.module
        for alias in node.names
        if alias.asname == alias.name
    }

    def get_attribute(name: str) -> object:
        if name not in defining_modules:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        return getattr(importlib.import_module(defining_modules[name]), name)

    def list_attributes() -> list[str]:
        return sorted({*vars(module), *defining_modules})

    return get_attribute, list_attributes, sorted(defining_modules)
