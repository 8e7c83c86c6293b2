"""Plan a build, run its stages in order, check the result and report it."""
