"""Arrays, Arrow, flat files and S3. Nothing here knows about markets."""
