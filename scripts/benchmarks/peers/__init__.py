"""The other tools that barstore is compared with."""
