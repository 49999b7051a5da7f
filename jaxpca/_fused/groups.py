"""How a GPU's threads divide a batch."""

MAX_COLUMNS = 16  # each thread holds the matrix's triangle, and 17 columns would spill registers
THREADS = 128  # in a block


def group_size(d: int) -> int:
    """The threads that share an element."""
    return 1 if d <= 10 else 4
