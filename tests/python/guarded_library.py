"""A wrapper of the library that puts guard bytes around every tensor of every call, whoever allocated it."""

import torch
from torch.utils._pytree import tree_map_only

MARGIN = 1024
MARK = 0xFF
"""NaN in every float type, so a stray load shows too."""


class _Storage:
    """A copy of a storage, with its alignment, between two margins."""

    def __init__(self, x):
        self.own = torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())
        self.start = MARGIN + self.own.data_ptr() % 64
        self.memory = self.own.new_full((len(self.own) // 8 * 8 + 2 * MARGIN + 128,), MARK)
        self.inside = self.memory[self.start : self.start + len(self.own)].copy_(self.own)
        self.before = self.memory.clone()
        self.outside = torch.ones_like(self.memory, dtype=torch.bool)

    def view(self, x):
        size = x.element_size()
        offset = self.start // size + x.storage_offset()
        spans = [1 if stride == 0 else length for length, stride in zip(x.shape, x.stride(), strict=True)]
        self.outside.as_strided((*spans, size), (*(size * stride for stride in x.stride()), 1), size * offset).zero_()
        return self.memory.view(x.dtype).as_strided(x.shape, x.stride(), offset)

    def hand_back(self, name):
        assert not ((self.memory != self.before) & self.outside).any(), f"{name} wrote outside its tensors"
        self.own.copy_(self.inside)


class GuardedLibrary:
    """Nothing may change in the margins, nor in the gaps between the elements of a view."""

    def __init__(self, library):
        self._library = library

    def __getattr__(self, name):
        def call(*arguments):
            storages = {}

            def guard(x):
                if x.numel() == 0:
                    return x
                key = x.untyped_storage().data_ptr()
                if key not in storages:
                    storages[key] = _Storage(x)
                return storages[key].view(x)

            result = getattr(self._library, name)(*tree_map_only(torch.Tensor, guard, arguments))
            for storage in storages.values():
                storage.hand_back(name)
            return result

        return call
