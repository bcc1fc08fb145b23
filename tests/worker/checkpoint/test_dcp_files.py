"""The files of a checkpoint are what torch would have written."""

import zipfile
from io import BytesIO

import pytest
import torch

from ft_worker.checkpoint import dcp_files


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.complex64])
@pytest.mark.parametrize("shape", [(2,), (3, 1, 5)])
def test_a_small_tensor_is_written_as_an_archive_that_torch_and_zip_accept(dtype, shape):
    tensor = (100 * torch.rand(shape)).to(dtype)
    archive = dcp_files.small_archive(tensor)
    assert torch.equal(torch.load(BytesIO(archive)), tensor)
    assert zipfile.ZipFile(BytesIO(archive)).testzip() is None
