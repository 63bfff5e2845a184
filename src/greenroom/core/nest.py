"""Nests: arrays inside dicts and tuples. Dict entries are always visited in sorted key order."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import optree

Nest = Any


def apply(function: Callable[..., Any], nest: Nest, *others: Nest) -> Nest:
    """Calls `function` on the corresponding leaves of the nests, and returns the results in the same structure."""
    return function(nest, *others) if type(nest) is np.ndarray else optree.tree_map(function, nest, *others)


def leaves(nest: Nest) -> list[Any]:
    """The arrays in a nest."""
    return [nest] if type(nest) is np.ndarray else optree.tree_leaves(nest)


def flatten(nest: Nest) -> tuple[list[Any], Any]:
    """The arrays in a nest, and its structure, which can be hashed and whose `unflatten` arranges such a list."""
    return optree.tree_flatten(nest)


def paths(nest: Nest) -> list[tuple[Any, ...]]:
    """The keys and indices that lead to each leaf."""
    return optree.tree_paths(nest)


def at(nest: Nest, path: tuple[Any, ...]) -> Any:
    """The entry that the keys and indices of `path` lead to."""
    for key in path:
        nest = nest[key]
    return nest


def sorted_keys(mapping: Any) -> list[Any]:
    """A mapping's keys in the order in which a dict's entries are visited."""
    return sorted(mapping.keys(), key=lambda key: (type(key).__name__, key))


def builder(template: Nest) -> Callable[[list[Any]], Nest]:
    """A function that arranges leaves as `template` does. A network that holds it can be sent to actors."""
    return partial(optree.tree_unflatten, optree.tree_structure(template))


def reader(template: Nest) -> Callable[[Nest], list[Any]]:
    """A function that lists a nest's leaves in the order of `template`, even if it has an OrderedDict in another."""
    return partial(_leaves_in_order, optree.tree_structure(template))


def _leaves_in_order(structure: optree.PyTreeSpec, nest: Nest) -> list[Any]:
    """Stands for the structure's own method, which cloudpickle refuses."""
    return structure.flatten_up_to(nest)


def split(tensors: Nest, size: int) -> Iterator[Nest]:
    """Consecutive pieces of `size` rows, as views."""
    columns, structure = optree.tree_flatten(tensors)
    return map(structure.unflatten, zip(*(column.split(size) for column in columns), strict=True))


def label(root: str, path: tuple[Any, ...]) -> str:
    """A leaf's name as a user would index it, such as observation['arm'][0]."""
    return root + "".join(f"[{key!r}]" for key in path)
