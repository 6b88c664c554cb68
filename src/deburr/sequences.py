"""Where texts or lists of tokens stop being the same."""


def parting_of[Items: (str, list[int])](*sequences: Items) -> int:
    """The length of the beginning that all of them share."""
    first, last = min(sequences), max(sequences)  # in sorted order, the others lie between these
    return next((index for index, item in enumerate(first) if item != last[index]), len(first))
