"""Writing an edit out: a merged checkpoint or a LoRA adapter, with a model card."""
