"""Memory is reclaimed between ticks, never in the middle of one."""

import ctypes
import gc

# The interpreter's own thresholds.
_YOUNG_OBJECTS = 700
_COLLECTIONS_PER_GENERATION = 10


def take_over_collection() -> None:
    """From now on only `collect_if_due` collects, and it never walks what start-up built."""
    gc.collect()
    gc.freeze()
    gc.disable()
    return_freed_memory()  # what loading the models took


def collect_if_due() -> None:
    """Does what the interpreter would have done by now."""
    young, middle, old = gc.get_count()
    if young <= _YOUNG_OBJECTS:
        return
    if old > _COLLECTIONS_PER_GENERATION:
        gc.collect(2)
    elif middle > _COLLECTIONS_PER_GENERATION:
        gc.collect(1)
    else:
        gc.collect(0)


def return_freed_memory() -> None:
    """glibc would keep each loading thread's high-water mark for ever."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
