"""Trade a long-only book on daily scores, and measure what it earns."""
