"""barstore.audit: looking for look-ahead by experiment."""
