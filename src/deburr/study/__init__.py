"""Storage, sampling, racing and resume. The only importer of Optuna."""
