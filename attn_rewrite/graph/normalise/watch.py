"""What an opaque call does, as seen from the operators that it runs on fake tensors."""

from typing import Any

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from attn_rewrite.graph.effects import storages_in, written_arguments
from attn_rewrite.internals import dispatch, operators, trees


class Watch(dispatch.TorchDispatchMode):
    """Sees writes through `.data` too, which no version counter does."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.written: set[StorageWeakRef] = set()
        self.foreign = False  # whether it reaches code that may do anything: a custom operator

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (schema := operators.schema(func)) is not None:
            if any(map(dispatch.is_subclass, trees.tree_leaves(args))):
                return NotImplemented  # it comes back here as operators on plain tensors
            named = dict(zip((a.name for a in schema.arguments), args, strict=False)) | kwargs
            self.written |= storages_in([named.get(name) for name in written_arguments(schema)])
        self.foreign |= operators.is_foreign(func)
        return func(*args, **kwargs)

    def assume_written(self, tensors: list[Tensor]) -> None:
        self.written |= storages_in(tensors)
