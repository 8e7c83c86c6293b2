"""The inner loops of a build: in C if the install found a compiler, and otherwise in numpy.

`portable.py` documents each kernel. `compiled.c` gives the same results, bit for bit.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from barstore.kernels import portable as kernels
else:
    try:
        import barstore.kernels.compiled as kernels
    except ImportError:
        from barstore.kernels import portable as kernels

IS_COMPILED = kernels.__name__.endswith("compiled")

__all__ = ["IS_COMPILED", "kernels"]
