"""A small cache of what is costly to make, such as analyses and compiled programs."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable

_KEPT = 16


class Cache[T]:
    """The most recently used values, for any thread."""

    def __init__(self) -> None:
        self._values, self._lock = OrderedDict[Hashable, T](), threading.RLock()

    def get(self, key: Hashable, make: Callable[[], T], keeps: Callable[[], bool] = lambda: True) -> T:
        with self._lock:
            value = self._values.pop(key) if key in self._values else make()
            if keeps():
                self._values[key] = value
                if len(self._values) > _KEPT:
                    self._values.popitem(last=False)
        return value
