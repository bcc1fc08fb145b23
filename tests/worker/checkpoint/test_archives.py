"""Any part of a tensor in a file can be read into any tensor, through little memory."""

import errno
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ft_worker.checkpoint import archives, disk
from ft_worker.errors import DiskError


def stored(folder, value):
    """The archive lies in the midst of its file, as DCP's do."""
    with open(folder / "data", "wb") as file:
        file.write(b"before")
        torch.save(value, file)
        length = file.tell() - 6
        file.write(b"after")
    return archives.load(archives.Files(folder), "data", 6, length)


@given(st.data(), st.lists(st.integers(1, 5), max_size=3), st.sampled_from([torch.float32, torch.float64]))
@settings(max_examples=60)
def test_any_part_is_read_into_any_layout(tmp_path_factory, data, shape, dtype):
    whole = torch.rand(shape)
    starts = [data.draw(st.integers(0, each - 1)) for each in shape]
    sizes = [data.draw(st.integers(1, each - start)) for each, start in zip(shape, starts, strict=True)]
    target = torch.empty(sizes[::-1], dtype=dtype).permute(list(range(len(sizes)))[::-1])
    target = target.contiguous() if data.draw(st.booleans()) else target
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(archives, "_STAGING_BYTES", data.draw(st.sampled_from([4, 24, 1000])))
        (piece := stored(tmp_path_factory.mktemp("part"), whole)).read_into(target, starts)
    piece.files.close()
    assert torch.equal(target, whole[tuple(slice(at, at + size) for at, size in zip(starts, sizes, strict=True))])


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.complex64, torch.float8_e4m3fn, torch.uint16])
def test_plain_tensors_stay_in_the_file(tmp_path, dtype):
    tensor = torch.arange(6).view(2, 3).to(dtype)
    content = stored(tmp_path, {"tensor": tensor, "empty": torch.empty(0, 2), "text": "x"})
    assert isinstance(content["tensor"], archives.FileTensor)
    content["tensor"].read_into(target := torch.empty(2, 3, dtype=dtype), [0, 0])
    assert (target.tolist(), content["text"]) == (tensor.tolist(), "x")
    target.resize_(100)


@pytest.mark.parametrize(
    "tensor",
    [torch.eye(2).to_sparse(), torch.rand(2, 3).T, torch.rand(5)[2:], torch.rand(2, dtype=torch.cfloat).conj()],
)
def test_any_other_tensor_is_loaded_by_torch(tmp_path, tensor):
    torch.testing.assert_close(stored(tmp_path, tensor), tensor, rtol=0, atol=0)


@pytest.mark.parametrize("tensor", [torch.rand(3), torch.eye(2).to_sparse()])
def test_an_io_error_at_any_read_is_retried_and_is_never_taken_for_damage(tmp_path, monkeypatch, tensor):
    preadv, reads = os.preadv, []

    def failing(*arguments):
        reads.append(None)
        if fails(len(reads)):
            raise OSError(errno.EIO, "Input/output error")
        return preadv(*arguments)

    def read(when):
        nonlocal fails
        fails, reads[:] = when, []
        if isinstance(piece := stored(tmp_path, tensor), torch.Tensor):
            return piece
        piece.read_into(target := torch.empty(3), [0])
        return target

    fails = None
    monkeypatch.setattr(os, "preadv", failing)
    torch.testing.assert_close(read(lambda count: count % 5 == 1), tensor, rtol=0, atol=0)
    monkeypatch.setattr(disk, "PATIENCE", 0)
    read(lambda _: False)
    for first in range(1, len(reads) + 1):
        with pytest.raises(DiskError):
            read(first.__le__)
