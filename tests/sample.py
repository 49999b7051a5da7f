"""The cases of a sampled test that CI runs: as few as have every value of every parameter."""

import hashlib


def covering(cases):
    """The names of some of `cases`, which maps each name to its parameters.

    It is a greedy cover. Ties go by a hash of the name, so the choice is the same in every run,
    and tests with the same parameters still combine them in different ways.
    """
    values = {
        name: {(parameter, repr(value)) for parameter, value in cases[name].items()}
        for name in sorted(cases, key=lambda name: hashlib.sha256(name.encode()).digest())
    }
    chosen, left = [], set().union(*values.values())
    while left:
        chosen.append(max(values, key=lambda name: len(values[name] & left)))
        left -= values[chosen[-1]]
    return chosen
