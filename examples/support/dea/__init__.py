"""Data envelopment analysis (DEA): the exact solver and the networks that approximate it."""
