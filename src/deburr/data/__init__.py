"""From files and datasets to conversations, and from those to token ids."""
