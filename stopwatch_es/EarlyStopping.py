"""Answers `from stopwatch_es import EarlyStopping`. A `__getattr__` that raised would break LightningCLI."""

raise ImportError(
    "each framework has its own EarlyStopping: import it from stopwatch_es.adapters.torch, "
    "stopwatch_es.adapters.keras, stopwatch_es.adapters.lightning or stopwatch_es.adapters.transformers. "
    "For any other loop, use stopwatch_es.Monitor"
)
