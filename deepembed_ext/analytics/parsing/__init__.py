"""Text to dates and numbers, and column type inference."""
