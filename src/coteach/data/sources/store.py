"""The owner of all that a command caches about its data: clients, listings and archive indexes."""

import contextvars
from collections.abc import Callable

from coteach.data.sources.archives import ArchiveReader
from coteach.data.sources.objects import ObjectReader
from coteach.data.sources.remote import RemoteClient


class Store:
    """A view of the data that assumes that it does not change. `encoding` is that of the names of
    archive members."""

    def __init__(self, encoding: str = "utf-8") -> None:
        self.remote = RemoteClient()
        self.objects = ObjectReader(self.remote)
        self.archives = ArchiveReader(self.objects, encoding)

    def activate(self) -> None:
        """Make this the store of the calling thread. Other threads keep their own."""
        _active_store.set(self)

    def bind_function[Item, Result](
        self, function: Callable[[Item], Result]
    ) -> Callable[[Item], Result]:
        """Return a version of `function` that uses this store on whichever thread calls it."""

        def call_function(item: Item) -> Result:
            with_store = contextvars.copy_context()
            with_store.run(self.activate)
            return with_store.run(function, item)

        return call_function


_active_store: contextvars.ContextVar[Store] = contextvars.ContextVar("store")


def get_store() -> Store:
    """Return the store of the calling thread, which gets a new one if it has none."""
    if _active_store.get(None) is None:
        Store().activate()
    return _active_store.get()
