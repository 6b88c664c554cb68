"""What is measured on replies and logits."""
