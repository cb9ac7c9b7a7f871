"""Prints without corrupting a progress bar."""

import sys


def print_line(text: str) -> None:
    """Print `text` to standard output. Any tqdm progress bar is cleared first, and redrawn below it."""
    if (tqdm := sys.modules.get("tqdm")) is None:  # there is no bar unless the program has imported it
        print(text)
    else:
        tqdm.tqdm.write(text)
