"""From stored results to one HTML file."""
