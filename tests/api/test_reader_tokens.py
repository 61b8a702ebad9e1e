"""The tokens of a `Sampler` and of a `Mixture`."""

import json

import jax
import numpy as np
import pytest

import stitcher
from helpers import FUTURE, assert_same_bits, counting, filled

KINDS = ["store", "episodes", "live", "mixture"]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("store")
    filled(counting(0, 100), path=path).close()
    return path


@pytest.fixture
def readers(store):
    """For each kind, a function that makes one."""
    buffer = filled(counting(0, 100), relabel=FUTURE)

    def sampler(steps):
        return lambda **options: stitcher.Sampler(steps, relabel=FUTURE, **options)

    sources = [(buffer, 0.25), (sampler(store)(), 0.75)]
    return {
        "store": sampler(store),
        "episodes": sampler(buffer.episodes[::2]),
        "live": sampler(buffer),
        "mixture": lambda **options: stitcher.Mixture(sources, **options),
    }


def token_of(reader):
    return json.loads(json.dumps(reader.checkpoint()))


def iterators(reader):
    return [reader.batches(8), reader.batches(8, gamma=0.5), reader.batches(8)]


def draws(reader, iterators, count=3):
    batches = [reader.sample(8), *(next(each) for each in iterators for _ in range(count))]
    return [np.asarray([batch.index, batch.goal_index]) for batch in batches]


@pytest.mark.parametrize("seed", [None, 2**64 - 1])
@pytest.mark.parametrize("kind", KINDS)
def test_a_reader_that_stops_and_resumes_draws_as_one_that_does_not(readers, kind, seed):
    reader = readers[kind](seed=seed)
    plain = readers[kind](resume=token_of(reader))
    ours, theirs = iterators(reader), iterators(plain)
    for count, stops in [(0, True), (5, False), (21, True), (3, True), (4, False)]:
        assert_same_bits(draws(reader, ours, count), draws(plain, theirs, count))
        token = token_of(reader)
        if stops:
            reader = readers[kind](resume=token, seed=seed)
            assert token_of(reader) == token
            ours = iterators(reader)


@pytest.mark.parametrize("kind", KINDS)
def test_with_another_seed_nothing_goes_on_from_the_token(readers, kind):
    reader = readers[kind](seed=1)
    running = iterators(reader)
    draws(reader, running)
    other, fresh = readers[kind](seed=2, resume=token_of(reader)), readers[kind](seed=2)
    found = draws(other, iterators(other))
    assert_same_bits(found, draws(fresh, iterators(fresh)))
    assert not any(map(np.array_equal, found, draws(reader, running)))


@pytest.mark.parametrize("kind", ["store", "mixture"])
def test_a_token_waits_for_a_jitted_function_that_is_still_drawing(readers, kind):
    reader = readers[kind]()
    in_jit = reader.in_jit
    program = jax.jit(lambda x: jax.lax.map(lambda _: in_jit.sample(8)[0].index, x[0, :20]))
    # An argument that is not ready yet makes JAX run the program on a thread of its own.
    slow = jax.jit(lambda x: jax.numpy.linalg.matrix_power(x, 16))
    for _ in range(2):
        running = program(slow(np.zeros((500, 500), np.float32)))
        token = reader.checkpoint()
        jax.block_until_ready(running)
        assert token == reader.checkpoint()


def test_a_token_of_another_kind_of_reader_is_refused(readers, store):
    names = {
        "store": "a Sampler of stores",
        "live": "a Sampler of a buffer",
        "mixture": "a Mixture",
    }
    tokens = {kind: token_of(readers[kind]()) for kind in names}
    for kind, name in names.items():
        for other in names.keys() - {kind}:
            with pytest.raises(ValueError, match=f"from {names[other]}.*cannot resume {name}"):
                readers[kind](resume=tokens[other])
        with pytest.raises(ValueError, match=f"from an EpisodeBuffer.*cannot resume {name}"):
            readers[kind](resume=token_of(filled(counting(0, 5))))
        for where in ("path", "load"):
            with pytest.raises(ValueError, match=f"from {name}.*cannot resume an EpisodeBuffer"):
                filled(resume=tokens[kind], **{where: store})
    assert len(stitcher.open(store)) == 40


@pytest.mark.parametrize("kind", ["store", "mixture"])
def test_a_damaged_token_is_refused(readers, kind):
    reader = readers[kind]()
    batches, _ = reader.batches(8), reader.pool(8, empty=True)
    next(batches)
    token = token_of(reader)
    damaged = [True, False, "token", json.dumps(token), [token], {}, token | {"more": object()}]
    damaged += [{k: v for k, v in token.items() if k != lost} for lost in token]
    damaged += [token | {name: wrong} for name in token for wrong in (None, -1, "1", [{}])]
    damaged += [token | {"draws": token["draws"] + 1}]
    for each in damaged:
        with pytest.raises(ValueError, match=r"a token from checkpoint\(\), unchanged"):
            readers[kind](resume=each)


def test_a_mixture_refuses_a_token_that_would_lose_a_sampler_s_priorities(store):
    mixture = stitcher.Mixture([(stitcher.Sampler(store, prioritize=1), 1)])
    with pytest.raises(ValueError, match="No token holds the priorities of a Sampler"):
        mixture.checkpoint()
