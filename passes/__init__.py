"""From a completed graph to per-rank programs: one pass a file, ordered in `chain`."""
