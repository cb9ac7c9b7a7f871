"""Analysis of finished runs: replay, the log readers, plots and the command line."""
