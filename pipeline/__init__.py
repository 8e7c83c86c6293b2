"""From sources to a store. Imports barstore.store; never torch."""
