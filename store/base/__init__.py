"""Helpers for arrays, Arrow, flat files and S3. Nothing here knows about markets."""
