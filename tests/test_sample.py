import itertools

from tests.sample import covering

WAYS, DTYPES, SHAPES = range(12), ["f4", "f8"], [(3, 2), (2, 3), (9, 9)]
CASES = {
    str(case): dict(zip(["way", "dtype", "shape"], case, strict=True))
    for case in itertools.product(WAYS, DTYPES, SHAPES)
}


def test_the_sample_has_every_value_of_every_parameter():
    chosen = [CASES[name] for name in covering(CASES)]
    assert sorted(case["way"] for case in chosen) == list(WAYS)
    assert {case["dtype"] for case in chosen} == set(DTYPES)
    assert {case["shape"] for case in chosen} == set(SHAPES)


def test_the_sample_does_not_depend_on_the_order_of_collection():
    assert covering(CASES) == covering(dict(reversed(CASES.items())))
