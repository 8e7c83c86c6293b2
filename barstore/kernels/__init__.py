"""The loops over every cell: compiled if the install found a C compiler, and else in numpy.

`portable.py` says what each does, and `compiled.c` gives the same bits.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from barstore.kernels import portable as kernels
else:
    try:
        import barstore.kernels.compiled as kernels
    except ImportError:
        from barstore.kernels import portable as kernels

__all__ = ["kernels"]
