"""CPU kernels. Each adds up a row in one fixed order, so a row's result never depends on its neighbours.

None allocates inside a parallel loop, where a failure would not be raised.
Only `arrays` is free of Numba. The rest is imported when a tensor first needs it.
"""
