"""Which iterators hand out the batches of a DataLoader. Those are resumed where they read it, and need no saving."""

import gc
import itertools
from types import CellType, FrameType, GeneratorType

from torch.utils.data import DataLoader

from ft_worker import torch_private

_DEEPEST = 4


def reads_loader(iterator: object, depth: int = 0) -> bool:
    if torch_private.is_loader_iterator(iterator):
        return True
    if type(iterator) not in (GeneratorType, itertools.cycle, zip, map) or depth > _DEEPEST:
        return False
    held = held_by(iterator)
    if type(iterator) is not GeneratorType:
        inner = [each for each in held if hasattr(type(each), "__next__")]
        return bool(inner) and all(reads_loader(each, depth + 1) for each in inner)
    names = iterator.gi_code.co_names
    held += [getattr(each, "__dict__", {}).get(name) for each in held for name in names]  # such as `self.loader`
    held += [iterator.gi_frame.f_globals.get(name) for name in names if iterator.gi_frame]
    if any(isinstance(each, DataLoader) and not torch_private.makes_stock_iterator(each) for each in held):
        return False
    is_loader = (isinstance(each, DataLoader) or each is DataLoader or reads_loader(each, depth + 1) for each in held)
    return any(is_loader) or any(name.endswith("dataloader") for name in names)


def held_by(iterator: object) -> list[object]:
    """Return what it refers to, also through a tuple, which is where `zip` and `map` keep their iterators."""
    held = gc.get_referents(iterator)
    for kind in FrameType, CellType, tuple:  # before Python 3.11, a generator's variables are in its frame
        held = [inner for each in held for inner in (gc.get_referents(each) if type(each) is kind else [each])]
    return held
