"""Which test cases are in the fast tier (`make test`), and which in the slow one (`make test-slow`).

The slow tier is every case that has the mark `slow`. A case gets that mark in one of four ways:

- The test, or one of its parameters, is marked `slow` by hand.
- The test is marked `covering`. The fast tier then keeps just enough cases to use every value of every parameter.
  `covering(fmt=["nvfp4", "q4_0"])` also limits a parameter to the values listed.
- The test takes the fixture `backend` or `instruction_set`. The fast tier keeps all cases on the default backend.
  On the others, it keeps just enough to use every backend, and every value of every parameter.
- The test is a `sweep` over random examples. The fast tier runs the first few of them.
"""

import inspect
from collections import Counter, defaultdict

import pytest
from hypothesis import given, settings

BACKEND_FIXTURES = ("backend", "instruction_set")


def sweep(*strategies, fast, slow):
    """Like hypothesis's `given`, with a number of examples for each tier."""

    def decorate(test):
        def run(examples, **fixtures):
            settings(max_examples=examples)(given(*strategies)(test))(**fixtures)

        fixtures = list(inspect.signature(test).parameters.values())[: -len(strategies)]
        run.__signature__ = inspect.Signature([*fixtures, inspect.signature(run).parameters["examples"]])
        run.__name__, run.__doc__ = test.__name__, test.__doc__
        return pytest.mark.parametrize("examples", [fast, pytest.param(slow, marks=pytest.mark.slow)])(run)

    return decorate


def covering_subset(cases):
    """The positions of a few cases that together have every value of every parameter.

    A case maps the name of each parameter to a hashable value. Among cases that add equally many new values, the one
    whose values have been used least wins, so that the combinations vary.
    """
    wanted, uses, chosen = {value for case in cases for value in case.items()}, Counter(), []

    def merit(position):
        values = cases[position].items()
        return len(wanted.intersection(values)), -sum(uses[value] for value in values)

    while wanted:
        chosen.append(max(range(len(cases)), key=merit))
        wanted.difference_update(cases[chosen[-1]].items())
        uses.update(cases[chosen[-1]].items())
    return chosen


def _case(item):
    """A format is known by its name. Other objects may be unhashable, so they are known by their identity."""
    params = {name: getattr(value, "name", value) for name, value in item.callspec.params.items()}
    return {name: value if isinstance(value, (str, int)) else id(value) for name, value in params.items()}


def _fast_cases(items, allowed):
    items = [item for item in items if all(_case(item)[name] in values for name, values in allowed.items())]
    cases = [_case(item) for item in items]
    return {items[position] for position in covering_subset(cases)}


def mark_slow_cases(items, default_backend):
    groups = defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and not item.get_closest_marker("slow"):
            backends = [item.callspec.params[name] for name in BACKEND_FIXTURES if name in item.callspec.params]
            groups[item.path, item.originalname, backends in ([], [default_backend])].append(item)
    for (*_, is_on_default), group in groups.items():
        marker = group[0].get_closest_marker("covering")
        if marker or not is_on_default:
            for item in set(group) - _fast_cases(group, marker.kwargs if marker else {}):
                item.add_marker(pytest.mark.slow)
