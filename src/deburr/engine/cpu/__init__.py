"""CPU kernels. Each adds up a row in one fixed order, so a row's result never depends on its neighbours."""
