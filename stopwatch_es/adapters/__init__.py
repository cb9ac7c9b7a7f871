"""For the checkout only: finds `adapters/` when Python runs from the repository's root."""

from pathlib import Path

__path__ = [str(Path(__file__).parents[2] / "adapters")]
