"""Runs the `stopwatch-es` command as `python -m stopwatch_es`."""

from .report.cli import main

raise SystemExit(main())
