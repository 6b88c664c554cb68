"""CPU kernels. Each adds up a row in one fixed order, so a row's result never depends on its neighbours.

None allocates inside a parallel loop, where a failure would not be raised.
"""
