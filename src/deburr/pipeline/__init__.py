"""The order of stages. Each command imports only its own, since Optuna and matplotlib are slow to load."""
