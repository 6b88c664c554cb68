"""The edits that a study may try: the gradient fit, and the parameters around it."""
