"""Delaying the tasks of a Dask array until another array is computed.

``dask.graph_manipulation.bind`` is meant for this, but loses the dependencies of sliced arrays.
This is the only module that imports private names of Dask.
"""

from typing import Any

import dask.array as da
from dask._task_spec import Alias, DataNode, Task, TaskRef, convert_legacy_graph
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.tokenize import tokenize


def schedule_after(dependency: Any, array: Any) -> Any:
    """Return a copy of ``array`` whose tasks start only after ``dependency`` is computed.

    ``dependency`` is a Dask array of one chunk. If ``array`` is None, return None.
    """
    if array is None:
        return None
    token, (dependency_key,) = tokenize(dependency.name), flatten(dependency.__dask_keys__())
    nodes = convert_legacy_graph(dict(array.__dask_graph__()))
    # Data nodes and futures are already in memory, so they are not copied.
    new_keys = {
        key: (f"{key[0]}-{token}", *key[1:]) if isinstance(key, tuple) else f"{key}-{token}"
        for key, node in nodes.items()
        if not isinstance(node, DataNode)
    }
    layer = {}
    for key, new_key in new_keys.items():
        layer[new_key] = nodes[key].substitute(new_keys, key=new_key)
        if new_keys.keys().isdisjoint(nodes[key].dependencies):
            layer[new_key] = Task(new_key, _return_first, layer[new_key], TaskRef(dependency_key))
    name = f"after-{tokenize(array.name, token)}"
    for key in flatten(array.__dask_keys__()):
        layer[name, *key[1:]] = Alias((name, *key[1:]), new_keys.get(key, key))
    graph = HighLevelGraph.from_collections(name, layer, dependencies=[dependency, array])
    return da.Array(graph, name, array.chunks, meta=array)


def _return_first(value: object, dependency: object) -> object:
    return value
