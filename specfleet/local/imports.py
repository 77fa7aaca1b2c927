"""Makes a process's large imports cheaper."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def long_lived() -> Iterator[None]:
    """A context for making objects that stay to the end, as a module's do.

    The garbage collector never looks at them, which saves a third of the time of `import torch`,
    and most of that of the exit.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
