"""Every training, loading and scoring option, defined once."""
