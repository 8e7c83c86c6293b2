"""Expressions that derive features from bars: their parser, and the engine that evaluates them."""
