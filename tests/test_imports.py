from pathlib import Path

import grimp

import fieldwise
from fieldwise.core.jit.cache import find_dependencies

SOURCE_ROOT = Path(fieldwise.__file__).parents[1]


def get_source_file(module):
    path = SOURCE_ROOT.joinpath(*module.split("."))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


def test_kernel_cache_key_covers_every_imported_module():
    """grimp parses the imports independently of the cache's own scan."""
    graph = grimp.build_graph("fieldwise", cache_dir=None)
    for module in graph.modules:
        expected = set(map(get_source_file, graph.find_upstream_modules(module)))
        assert expected <= find_dependencies(get_source_file(module)), module


def test_every_public_name_loads():
    assert all(getattr(fieldwise, name) is not None for name in fieldwise.__all__)
