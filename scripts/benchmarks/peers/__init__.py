"""The other tools that barstore is measured beside."""
