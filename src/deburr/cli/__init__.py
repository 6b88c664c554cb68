"""Arguments, and all terminal output."""
