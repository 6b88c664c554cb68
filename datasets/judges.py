def wordy(prompt: str, reply: str) -> bool:
    return len(reply.split()) > 40
