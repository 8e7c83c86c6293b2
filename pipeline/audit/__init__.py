"""Test a store for look-ahead, by rebuilding it from truncated bars and by other checks."""
