"""Build memory-mapped stores of normalised training windows from minute bars, and train on them.

`__init__.pyi` lists the public names. Each is imported on first use, so that a build never
imports torch and training never imports DuckDB.
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
