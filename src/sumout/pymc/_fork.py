"""JAX hangs in a forked process, and `pm.sample` forks. So a child asks its parent to compute for it.

Each fork gets a pipe, and a thread in the parent that answers on it until the child exits. The parent has
the compiled program already, and XLA lets go of the GIL, so chains still run side by side.
"""

import functools
import gc
import os
import threading
import uuid
import weakref
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Concatenate

import cloudpickle

_objects: "weakref.WeakValueDictionary[int, Remote]" = weakref.WeakValueDictionary()
_forking = threading.local()
_to_children: set[Connection] = set()
_to_parent: Connection | None = None
_asking = threading.Lock()


class Remote:
    """An object with methods marked `in_parent`. It must pickle, in case the parent does not have it."""

    def __init__(self) -> None:
        self.token = uuid.uuid4().int
        _objects[self.token] = self


def in_parent[R: Remote, **P, T](method: Callable[Concatenate[R, P], T]) -> Callable[Concatenate[R, P], T]:
    """In a forked process, run the method on the parent's copy of the object."""

    @functools.wraps(method)
    def call(self: R, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if _to_parent is None:
            return method(self, *args, **kwargs)
        with _asking:
            _to_parent.send((self.token, method.__name__, args, kwargs))
            while (reply := _to_parent.recv()) is None:
                _to_parent.send_bytes(cloudpickle.dumps(self))
        result, error = reply
        if error is not None:
            raise error
        return result

    return call


def _answer(child: Connection) -> None:
    token, target = None, None
    try:
        while True:
            wanted, name, args, kwargs = child.recv()
            try:
                if wanted != token:
                    target = _objects.get(wanted)
                    if target is None:
                        child.send(None)
                        target = cloudpickle.loads(child.recv_bytes())
                    token = wanted
                child.send((getattr(target, name)(*args, **kwargs), None))
            except Exception as error:
                token = None if target is None else token
                child.send_bytes(cloudpickle.dumps((None, error)))
    except (EOFError, OSError):
        pass  # The child has exited.
    finally:
        _to_children.discard(child)
        child.close()


def _before_fork() -> None:
    _forking.ends = Pipe() if _objects else None


def _after_fork_in_parent() -> None:
    if _forking.ends is not None:
        child, theirs = _forking.ends
        theirs.close()
        _to_children.add(child)
        threading.Thread(target=_answer, args=[child], name="sumout-fork", daemon=True).start()


def _after_fork_in_child() -> None:
    global _to_parent, _asking
    if _forking.ends is not None:
        gc.freeze()  # Collecting the parent's JAX arrays could wait on a lock whose thread is gone.
        theirs, parent = _forking.ends
        for connection in (theirs, *_to_children, *filter(None, [_to_parent])):
            connection.close()
        _to_children.clear()
        _to_parent, _asking = parent, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
    )
