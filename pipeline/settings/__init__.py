"""Every build option, defined once."""
