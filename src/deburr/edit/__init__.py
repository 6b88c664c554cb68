"""The edit, its directions, and the space of edits that a search looks through."""
