"""Each benchmark measures deburr and its baseline in one run, and prints a Markdown table."""
