"""The rules against Paddle's answers, and against running each op on simulated ranks."""

import itertools
import json
import math
import random
from functools import reduce

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from blocktensor import spmd
from blocktensor.spmd import DistSpec

from ..helpers import shared_file
from ..tiers import sweep

MESH = (2, 3)
PLACES = list(itertools.product(*map(range, MESH)))
MERGES = {"sum": torch.add, "avg": torch.add, "max": torch.maximum, "min": torch.minimum, "prod": torch.mul}
MERGES |= {"any": torch.maximum, "all": torch.minimum}
NEUTRAL = {"max": -math.inf, "min": math.inf, "prod": 1, "any": 0, "all": 1, "sum": 0, "mean": 0}


def span(spec, dim, place):
    size, mesh_dim = spec.shape[dim], spec.dims_mapping[dim]
    if mesh_dim == -1:
        return slice(0, size)
    step = -(-size // MESH[mesh_dim])
    return slice(min(step * place[mesh_dim], size), min(step * (place[mesh_dim] + 1), size))


def shard(tensor, spec, place):
    return tensor[tuple(span(spec, dim, place) for dim in range(tensor.ndim))]


def combined(terms, partial, place):
    """The value at `place`, reduced over the Partial mesh dims."""
    if not partial:
        return terms[place]
    (mesh_dim, kind), *rest = partial.items()
    others = [(*place[:mesh_dim], i, *place[mesh_dim + 1 :]) for i in range(MESH[mesh_dim])]
    return reduce(MERGES[kind], (combined(terms, dict(rest), other) for other in others)) / (
        MESH[mesh_dim] if kind == "avg" else 1
    )


def run(op, tensors, attributes, plan=None, place=None):
    """The op on whole tensors, or on one rank's shards."""
    x = tensors[0]
    if op in NEUTRAL:
        dims = [dim % x.ndim for dim in attributes["dim"]] or list(range(x.ndim))
        count = math.prod(plan.inputs[0].shape[dim] if plan else x.shape[dim] for dim in dims)
        is_average = (
            plan
            and op == "mean"
            and any(plan.outputs[0].partial.get(plan.inputs[0].dims_mapping[d]) == "avg" for d in dims)
        )
        count = math.prod(x.shape[dim] for dim in dims) if is_average else count
        step = {"max": torch.amax, "any": torch.amax, "min": torch.amin, "all": torch.amin, "prod": torch.prod}.get(
            op, torch.sum
        )
        x = (x > 0).double() if op in ("any", "all") else x
        for dim in dims:  # one neutral element more, for empty shards
            x = step(torch.cat([x, torch.full_like(x.sum(dim, True), NEUTRAL[op])], dim), dim, True)
        return [(x if attributes["keepdim"] else x.squeeze(dims)) / (count if op == "mean" else 1)]
    if op == "reshape" and plan:
        return [x.reshape(shard(torch.empty(plan.outputs[0].shape), plan.outputs[0], place).shape)]
    if op == "embedding":
        first = span(plan.inputs[1], 0, place).start if plan else 0
        return [(x[..., None] == torch.arange(len(tensors[1])) + first).double() @ tensors[1]]
    if op == "slice":
        for dim, start, end in zip(attributes["dim"], attributes["start"], attributes["end"], strict=True):
            x = x if plan and plan.inputs[0].dims_mapping[dim] != -1 else torch.ops.aten.slice(x, dim, start, end)
        return [x]
    if op == "native_layer_norm":
        shape = attributes["normalized_shape"]
        return list(torch.native_layer_norm(x, shape, *(t.view(shape) for t in tensors[1:]), 1e-5))
    if op == "where":
        return [torch.where(x > 0, *tensors[1:])]
    function = getattr(F if op in ("linear", "pad") else torch, op)
    result = function(*([tensors] if op == "cat" else tensors), **attributes)
    return list(result) if isinstance(result, tuple) else [result]


def assert_valid(plan, attributes):
    wholes, locals_ = [], []
    for index, spec in enumerate(plan.inputs):
        noise = {}
        for place in PLACES:
            key = tuple(place[mesh_dim] for mesh_dim in spec.partial)
            noise[place] = torch.randn(
                spec.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(hash((index, key)) % 2**32)
            )
            if plan.op == "embedding" and index == 0:
                noise[place] = (noise[place].abs() * 100).floor() % plan.inputs[1].shape[0]
        wholes.append(combined(noise, spec.partial, PLACES[0]))
        locals_.append({place: shard(noise[place], spec, place) for place in PLACES})
    results = {place: run(plan.op, [each[place] for each in locals_], attributes, plan, place) for place in PLACES}
    for index, (spec, expected) in enumerate(zip(plan.outputs, run(plan.op, wholes, attributes), strict=True)):
        assert spec.shape == expected.shape
        for place in PLACES:
            terms = {other: result[index] for other, result in results.items()}
            torch.testing.assert_close(
                combined(terms, spec.partial, place), shard(expected, spec, place), msg=str(plan)
            )


def swapped(values):
    return [*values[:-2], *values[-2:][::-1]]


def translate(case):
    """A case in torch's names, and a function that puts its mappings in Paddle's order again."""
    op, a, shapes = case["op"], case["attrs"], case["shapes"]
    flips = [a.get("trans_x"), a.get("trans_y"), *[False] * 9]

    def arrange(per_input):
        return [swapped(each) if flip else list(each) for each, flip in zip(per_input, flips, strict=False)]

    if op in NEUTRAL:
        return op, {"dim": a["axis"], "keepdim": a["keepdim"]}, arrange
    if op == "split":
        sections = a.get("sections") or shapes[0][a["axis"]] // a["num"]
        return op, {"split_size_or_sections": sections, "dim": a["axis"]}, arrange
    if op == "layer_norm":
        return "native_layer_norm", {"normalized_shape": shapes[0][a["begin_norm_axis"] :]}, arrange
    names = {"axis": "dim", "perm": "dims", "shape": "shape", "axes": "dim", "starts": "start", "ends": "end"}
    return (
        {"transpose": "permute", "concat": "cat"}.get(op, op),
        {names[k]: v for k, v in a.items() if k in names},
        arrange,
    )


def test_paddles_cases():
    cases = json.loads(shared_file("reference/paddle_spmd.json").read_text())
    assert len(cases) == 417
    for case in cases:
        op, attributes, arrange = translate(case)
        inputs = list(map(DistSpec, arrange(case["shapes"]), arrange(case["dims_mappings"])))
        plan = spmd.infer(op, inputs, MESH, **attributes)
        if case["dir"] == "reverse":
            # torch keeps the normalized dims in a layer norm's statistics, and Paddle drops them.
            wanted = [
                [*mapping, *[-1] * (len(spec.shape) - len(mapping))]
                for mapping, spec in zip(case["given_out_dims_mappings"], plan.outputs, strict=True)
            ]
            plan = spmd.infer_reverse(
                op, inputs, list(map(DistSpec, (spec.shape for spec in plan.outputs), wanted)), MESH, **attributes
            )
        assert_valid(plan, attributes)
        if case["verdict"] == "exact" or case["why"] == "partial_type":
            assert arrange([spec.dims_mapping for spec in plan.inputs]) == case["inferred_dims_mappings"], case["id"]
            for spec, mapping in zip(plan.outputs, case["out_dims_mappings"], strict=True):
                assert list(spec.dims_mapping[: len(mapping)]) == mapping, case["id"]
                assert spec.partial == dict.fromkeys(
                    case["partial_dims"], case["correct_partial_type"] or case["partial_type"]
                )
        if case["why"] == "uneven_mean":
            assert "avg" not in plan.outputs[0].partial.values()


def random_problem(rng):
    a, b, c, d = (rng.choice([1, 2, 4, 5, 6, 12]) for _ in range(4))
    dims = rng.sample([0, 1, -1], rng.randint(0, 2))
    return rng.choice(
        [
            *((op, [(a, b, c)], {"dim": dims, "keepdim": rng.random() < 0.5}) for op in NEUTRAL),
            *(
                (op, [(a, b, c), rng.choice([(b, 1), (a, b, c), ()])], {})
                for op in ("add", "sub", "mul", "div", "maximum")
            ),
            ("relu", [(a, b)], {}),
            ("neg", [(a, b)], {}),
            ("where", [(a, 1), (b,), (a, b)], {}),
            ("matmul", [rng.choice([(b,), (a, b), (d, 1, a, b)]), rng.choice([(b,), (b, c), (a, b, c)])], {}),
            ("linear", [(d, a, b), (c, b), (c,)], {}),
            ("addmm", [(1, c), (a, b), (b, c)], {}),
            ("transpose", [(a, b, c)], {"dim0": -1, "dim1": 0}),
            ("reshape", [(a, b, c * d)], {"shape": rng.choice([(-1,), (a * b, c, d), (b, a, 1, -1), (a, b * c, d)])}),
            ("cat", [(a, b), (a, c)], {"dim": -1}),
            ("split", [(a, b + 2)], {"split_size_or_sections": 2, "dim": 1}),
            ("slice", [(a, b, c)], {"dim": [0, 2], "start": [0, 1], "end": [5, -1]}),
            ("pad", [(a, b, c)], {"pad": (1, 2, 0, 0), "value": rng.choice([0, 3.0])}),
            ("softmax", [(a, b)], {"dim": 0}),
            ("native_layer_norm", [(a, b, c), (c,), (c,)], {"normalized_shape": (c,)}),
            ("embedding", [(a, b), (c, d)], {}),
        ]
    )


def random_spec(rng, shape, kind):
    mapping, partial = [-1] * len(shape), {}
    for mesh_dim in range(len(MESH)):
        choice = rng.randrange(len(shape) + 3)
        if choice < len(shape) and mapping[choice] == -1:
            mapping[choice] = mesh_dim
        elif choice > len(shape) and kind:
            partial[mesh_dim] = kind
    return DistSpec(shape, mapping, partial)


@sweep(st.integers(0, 2**32), fast=400, slow=1500)
def test_every_answer_is_right_on_simulated_ranks(seed):
    rng = random.Random(seed)
    (op, shapes, attributes), kind = random_problem(rng), rng.choice(["sum", "sum", "avg", "max", "min", "prod"])
    inputs = [random_spec(rng, shape, kind) for shape in shapes]
    plan = spmd.infer(op, inputs, MESH, **attributes)
    assert_valid(plan, attributes)
    wanted = [random_spec(rng, spec.shape, None) for spec in plan.outputs]
    reverse = spmd.infer_reverse(op, inputs, wanted, MESH, **attributes)
    assert not any(spec.partial for spec in reverse.inputs + reverse.outputs)
    assert_valid(reverse, attributes)


@pytest.mark.parametrize(
    ("op", "kinds", "attributes", "passes"),
    [
        ("sum", ["sum"], {}, True),
        ("mean", ["avg"], {}, True),
        ("amax", ["max"], {}, True),
        ("amax", ["sum"], {}, False),
        ("sum", ["any"], {}, False),
        ("relu", ["sum"], {}, False),
        ("t", ["max"], {}, True),
        ("add", ["sum", "sum"], {}, True),
        ("add", ["sum", None], {}, False),
        ("mul", [None, "sum"], {}, True),
        ("div", [None, "sum"], {}, False),
        ("matmul", ["sum", None], {}, True),
        ("pad", ["sum"], {"pad": (1, 1), "value": 2}, False),
    ],
)
def test_linearity(op, kinds, attributes, passes):
    plan = spmd.infer(op, [DistSpec((4, 4), partial=kind and {0: kind}) for kind in kinds], (2,), **attributes)
    assert bool(plan.outputs[0].partial) == passes == (not plan.collectives)


def test_a_plan_prints_its_collectives():
    plan = spmd.infer("matmul", [DistSpec((2, 6), (0, -1), {1: "sum"}), DistSpec((6, 60), (1, 0))], MESH)
    assert str(plan).splitlines() == [
        "matmul on a mesh of (2, 3)",
        "  input 0: shape [2, 6], mapping [0, -1], partial {1: 'sum'} -> mapping [-1, 1]",
        "  input 1: shape [6, 60], mapping [1, 0]",
        "  all_gather of input 0 over mesh dim 0",
        "  reduce_scatter(sum) of input 0 over mesh dim 1",
        "  output 0: shape [2, 60], mapping [-1, 0], partial {1: 'sum'}",
    ]
    assert spmd.infer("var", [DistSpec((4, 6), (0, 1))], MESH, dim=1).collectives == [
        "all_reduce of statistics over mesh dim 1"
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: spmd.infer("fft", [], MESH), "no rule for 'fft'"),
        (lambda: spmd.infer("sum", [DistSpec((4,), (2,))], MESH), "lacks"),
        (lambda: spmd.infer("sum", [DistSpec((4,))], MESH, axis=0), "unknown attribute 'axis'"),
        (lambda: spmd.infer("matmul", [DistSpec((4, 5))] * 2, MESH), "equal letters need equal sizes"),
        (lambda: spmd.infer_reverse("relu", [DistSpec((4,))], [DistSpec((5,))], MESH), "give specs of shapes"),
        (lambda: spmd.register_rule("sum", spmd.Rule("a->")), "already has a rule"),
        (lambda: spmd.Rule("a,b"), "bad equation"),
        (lambda: DistSpec((4, 4), (0, 0)), "twice"),
        (lambda: DistSpec((4, 4), (0,)), "does not fit"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
