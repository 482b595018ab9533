"""Models that answer in one pass. Each task is one file, listed in `registry`."""
