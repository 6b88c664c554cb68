"""The gradient fit of an edit. The model's weights stay as they are."""
