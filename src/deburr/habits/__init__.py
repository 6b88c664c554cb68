"""What a habit is, and how it is told in a reply."""
