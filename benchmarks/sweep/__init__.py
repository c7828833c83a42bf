"""Speed on random shapes, so that no kernel is tuned to the named workloads alone."""
