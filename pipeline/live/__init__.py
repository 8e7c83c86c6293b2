"""Turn bars into windows as they arrive, holding only what later windows need."""
