"""The built-in models, and one interface for them and for the user's own."""
