"""One layer of the KV cache, without transformers."""

import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F

import blocktensor as bt
from blocktensor._kernels import Scoring
from blocktensor._models.cache import deferred
from blocktensor._models.cache.buffers import per_token
from blocktensor._models.cache.rotation import LEADING, Rope
from blocktensor._models.cache.store import Store, parse_formats

from ..kernels.test_attention import scorings, textbook


def tokens(count, size=64, batch=2, heads=2, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(batch, count, heads, size, generator=generator).transpose(1, 2)


def filled(formats, keys, values, cuts=(), **options):
    store = Store(*parse_formats("test", formats), **options)
    for pair in zip(keys.tensor_split(cuts, 2), values.tensor_split(cuts, 2), strict=True):
        store.append(*pair)
    return store


def contents(store, first=0):
    states = deferred.resolve(deferred.states_of(store, first))
    return [each.dequantize() if isinstance(each, bt.BlockTensor) else each for each in states]


@pytest.mark.parametrize("size", [64, 5, 80])
@pytest.mark.covering
def test_values_are_those_of_quantize(backend, fmt, size):
    record = bt.formats()[fmt]
    if record.outer_block_size:
        with pytest.raises(ValueError, match=f"cannot hold {fmt}.*use a format"):
            parse_formats("test", fmt)
        return
    values = tokens(11, size)
    got = deferred.resolve(deferred.states_of(filled(f"float16,{fmt}", values, values, [1, 3]), 0)[1])
    assert (got.format, got.block_size[:3]) == (record, (1, 1, 1))
    expected = bt.quantize(values, fmt, block_size=got.block_size, scale_rule="search" if record.bits < 8 else None)
    if got.outer_scale is None:
        assert torch.equal(got.dequantize(), expected.dequantize())
    else:
        assert (got - values).norm() < 1.1 * (expected - values).norm()


@pytest.mark.parametrize("formats", ["q8_0", "q4_0", "q5_0,bfloat16"])
def test_appending_changes_no_old_byte_and_the_cuts_do_not_matter(backend, formats):
    keys, values = tokens(300), tokens(300, 32, seed=1)
    store = filled(formats, keys[:, :, :20], values[:, :, :20], [1, 2, 7, 8, 9])

    def early_bytes():
        held = store.buffers
        return [each[:, :, LEADING:20].clone() for states in (held.keys, held.values) for each in per_token(states)]

    before, room = early_bytes(), store.buffers
    store.append(keys[:, :, 20:200], values[:, :, 20:200])
    assert store.buffers is room
    store.append(keys[:, :, 200:], values[:, :, 200:])
    assert all(map(torch.equal, before, early_bytes()))
    assert all(map(torch.equal, contents(store), contents(filled(formats, keys, values))))


@pytest.mark.covering
@pytest.mark.parametrize("formats", ["q8_0,q4_0", "q4_0", "float16"])
@pytest.mark.parametrize(("length", "total", "first"), [(1, 3, 0), (9, 9, 0), (1, 90, 5), (30, 90, 0), (2, 90, 20)])
@pytest.mark.parametrize("size", [64, 24])
def test_attention_is_that_of_the_contents(backend, formats, length, total, first, size):
    query, keys = tokens(length, size, heads=6, seed=2), tokens(total, size) + tokens(1, size, seed=3)
    for scoring in scorings(query, total - first):
        store = filled(formats, keys, tokens(total, 32, seed=1), softcap=bool(scoring.softcap))
        expected, _ = textbook(query, *contents(store, first), scoring)
        torch.testing.assert_close(store.attend(query, scoring, first), expected.float(), atol=3e-5, rtol=0)


def test_large_fixed_channels_cost_four_bit_keys_nothing(backend):
    keys, offsets = tokens(200), torch.zeros(64).index_fill(0, torch.tensor([30, 62]), 300)
    keys[:, :, 1:] += offsets
    restored, _ = contents(filled("q4_0", keys, keys, rope=Rope(1e6)))
    assert (restored - keys).std() < 0.1
    assert (bt.quantize(keys, "q4_0") - keys).std() > 0.9
    assert torch.equal(restored[:, :, :LEADING], keys[:, :, :LEADING].half().float())


@pytest.mark.parametrize("name", ["q4_0", "mxfp4", "q5_1"])
def test_rotated_keys_keep_their_length_and_values_come_back(name):
    keys = tokens(500)
    restored, values = contents(filled(name, keys, keys, softcap=True))
    error = (bt.quantize(keys, name, scale_rule="search") - keys).square().mean()
    assert abs((restored * keys).sum() / keys.square().sum() - 1) < 0.6 * error
    assert (values - keys).square().mean() < 1.1 * error


def test_hidden_first_keys_that_are_not_finite_do_no_harm(backend):
    keys, mask = tokens(30), (torch.arange(30) >= 3).expand(2, 2, 1, 30)
    keys[:, :, :3] = math.nan
    assert filled("q4_0", keys, tokens(30)).attend(tokens(1), Scoring(0.1, mask=mask)).isfinite().all()


def test_steady_channels_are_those_that_rope_barely_turns():
    angles = 2048 / 1e5 ** (torch.arange(0, 32, 2) / 32)
    assert Rope(1e5, 0.5).steady_channels(64) == [*(angles < math.pi).repeat(2).tolist(), *[True] * 32]


@pytest.mark.parametrize("formats", ["q8_0", "q4_0"])
def test_cropping_selecting_and_copying(formats):
    keys, others, rows = tokens(30), tokens(30, seed=1), torch.tensor([1, 1, 0])
    store = filled(formats, others, others)
    store.crop(30)
    store.append(keys[:, :, :3], keys[:, :, :3])
    store.append(others, others)
    store.crop(30)
    store.append(keys[:, :, 3:], keys[:, :, 3:])
    for each in (copy.deepcopy(store), pickle.loads(pickle.dumps(store)), store):
        each.select(rows)
        each.append(others[rows], others[rows])
        expected = torch.cat([keys, others], 2)[rows]
        assert all(map(torch.equal, contents(each), contents(filled(formats, expected, expected))))


def test_a_sliding_layer_stays_small():
    keys = tokens(1000, 32)
    store = filled("q8_0", keys, keys, list(range(7, 1000, 7)), window=10)
    assert store.buffers.keys.shape[2] == 256
    assert store.nbytes == 2 * bt.quantize(keys[:, :, :10], "q8_0").nbytes
    store.crop(50)
    assert torch.equal(contents(store, 941)[0], bt.quantize(keys[:, :, 941:950], "q8_0").dequantize())
    with pytest.raises(ValueError, match="sliding layer has dropped"):
        store.crop(500)
    store.checkpoint = store.length
    for piece in keys.split(100, 2):
        store.append(piece, piece)
    assert store.can_crop(1000)


def test_the_room_grows_geometrically():
    store, token, rooms = Store(*parse_formats("test", "q8_0")), tokens(8, 32, 1, 1), set()
    for _ in range(1000):
        store.append(token, token)
        rooms.add(store.buffers)
    assert len(rooms) <= 10


def test_stand_ins_are_fused_or_else_act_as_their_values(monkeypatch):
    query, store = tokens(3, heads=6), filled("q4_0", tokens(40), tokens(40, seed=1))
    (keys, values), dense = deferred.states_of(store, 0), contents(store)
    expected = F.scaled_dot_product_attention(query, *dense, enable_gqa=True)
    assert torch.equal(torch.cat([keys, keys]).mT + 1, torch.cat([dense[0]] * 2).mT + 1)
    repeated = [each[:, :, None, :, :].expand(2, 2, 3, 40, 64).reshape(2, 6, 40, 64) for each in (keys, values)]
    assert torch.equal(repeated[0], dense[0].repeat_interleave(3, 1))
    with monkeypatch.context() as patch:
        patch.delattr(deferred.Deferred, "_resolve")
        torch.testing.assert_close(F.scaled_dot_product_attention(query, *repeated), expected)
    store.select(torch.tensor([1, 0]))
    torch.testing.assert_close(F.scaled_dot_product_attention(query, *repeated), expected)


def test_it_outlives_inference_mode(backend):
    with torch.inference_mode():
        store = filled("q4_0", tokens(3), tokens(3))
    store.append(tokens(9).requires_grad_(), tokens(9))
    assert not contents(store)[0].requires_grad


def test_refusals():
    store = filled("q4_0", tokens(20), tokens(20))
    for call, message in (
        (lambda: store.append(tokens(1, batch=3), tokens(1, batch=3)), "holds 2 sequences.*got 3"),
        (lambda: store.append(tokens(1), tokens(2)), r"pass both as \[batch"),
        (lambda: store.attend(tokens(1), Scoring(1, softcap=5)), "attn_logit_softcapping"),
        (lambda: store.attend(tokens(1, 32), Scoring(1)), "query has shape"),
        (lambda: store.crop(21), "cannot crop 21 of 20"),
        (lambda: bt._kernels.cpu_backend().append(store.native, 250, tokens(7), tokens(7)), "do not fit the room"),
        (lambda: parse_formats("test", "q8_0,q8_0,q8_0"), "too many"),
        (lambda: parse_formats("test", "q9"), "q9"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    assert store.length == 20
