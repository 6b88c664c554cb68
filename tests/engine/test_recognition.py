from deburr.engine.recognition import same_code


def bare(x):
    return x.sum(keepdim=True) + 0.5


def documented(x):
    """The same instructions."""
    return x.sum(keepdim=True) + 0.5


def other_constant(x):
    return x.sum(keepdim=True) + 1.5


def other_method(x):
    return x.mean(keepdim=True) + 0.5


def test_only_what_runs_tells_two_functions_apart():
    assert same_code(documented, bare)
    assert not same_code(other_constant, bare) and not same_code(other_method, bare)
