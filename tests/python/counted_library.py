"""A wrapper of the library that counts its calls."""

import collections
import contextlib
from unittest import mock

import tegula


@contextlib.contextmanager
def counted_calls():
    """Yields the counts, by the functions' names."""
    counts, native = collections.Counter(), tegula._library.native

    class Counting:
        def __getattr__(self, name):
            counts[name] += 1
            return getattr(native, name)

    with mock.patch.object(tegula._library, "native", Counting()):
        yield counts
