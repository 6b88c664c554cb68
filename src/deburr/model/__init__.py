"""Finding and loading a model, and the modules that write to its residual stream."""
