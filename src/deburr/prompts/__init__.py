"""From prompt sources to chats to token ids."""
