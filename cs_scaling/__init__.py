"""Train a ladder of small runs, fit a scaling law, and forecast the big run.

The public names are listed in `__init__.pyi`. Each is imported when first used, so making configs loads neither pandas
nor JAX.
"""

import lazy_loader

__version__ = "0.2.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
