"""Watch the Python interpreter in one thread, without displacing a debugger or a coverage tool."""

import contextlib
import functools
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple

_UNRESERVED_TOOLS = (4, 3)


class _Watch(NamedTuple):
    thread: int
    code: CodeType | None
    callbacks: dict[int, Callable[..., Any]]


class _Monitor:
    """Holds one `sys.monitoring` tool for as long as any thread watches."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._watches: tuple[_Watch, ...] = ()
        self._tool: int | None = None

    @contextlib.contextmanager
    def watching(self, code: CodeType | None = None, **callbacks: Callable[..., Any]) -> Iterator[None]:
        """Pass this thread's events, in `code` or anywhere, to the callbacks named after them."""
        by_event = {getattr(sys.monitoring.events, name): callback for name, callback in callbacks.items()}
        watch = _Watch(threading.get_ident(), code, by_event)
        with self._lock:
            self._watches += (watch,)
            self._update(watch)
        try:
            yield
        finally:
            with self._lock:
                self._watches = tuple(other for other in self._watches if other is not watch)
                self._update(watch)

    def _update(self, changed: _Watch) -> None:
        monitoring = sys.monitoring
        if self._tool is None:
            self._tool = next((i for i in _UNRESERVED_TOOLS if monitoring.get_tool(i) is None), None)
            if self._tool is None:
                return
            monitoring.use_tool_id(self._tool, "sumout")
        for event in changed.callbacks:
            monitoring.register_callback(self._tool, event, functools.partial(self._dispatch, event))
        wanted = [event for watch in self._watches if watch.code is changed.code for event in watch.callbacks]
        events = functools.reduce(operator.or_, wanted, 0)
        if changed.code is None:
            monitoring.set_events(self._tool, events)
        else:
            monitoring.set_local_events(self._tool, changed.code, events)
        if not self._watches:
            monitoring.free_tool_id(self._tool)
            self._tool = None

    def _dispatch(self, event: int, *details: Any) -> Any:
        answer, thread = None, threading.get_ident()
        for watch in self._watches:
            if watch.thread == thread and event in watch.callbacks:
                answer = watch.callbacks[event](*details)
        return answer


watching = _Monitor().watching
