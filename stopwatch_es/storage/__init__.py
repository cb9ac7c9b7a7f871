"""One file of weights: its format, metadata, checksums and atomic replacement."""
