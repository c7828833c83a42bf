"""DataFrames to category codes and floats."""
