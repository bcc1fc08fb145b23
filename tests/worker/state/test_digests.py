"""Any one flipped bit changes a digest, on the host and by the way that a device's tensors take."""

import pytest
import torch

from ft_worker.state.digests import Digester

BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.uint8])
@pytest.mark.parametrize("layout", ["plain", "transposed", "strided", "scalar"])
def test_one_flipped_bit_changes_the_digest(dtype, layout):
    whole = torch.ones(300, 202, dtype=dtype)
    tensor = {"plain": whole, "transposed": whole.t(), "strided": whole[:, ::2], "scalar": whole[299, 200]}[layout]
    digester, bits = Digester(), whole.view(BITS[whole.itemsize])
    before = digester.digest([torch.ones(3), tensor])
    for bit in (1, torch.iinfo(bits.dtype).min):
        bits[299, 200] ^= bit
        assert digester.digest([torch.ones(3), tensor]) != before
        bits[299, 200] ^= bit
        assert digester.digest([torch.ones(3), tensor]) == before


def test_a_tensor_that_has_moved_is_read_where_it_is_now():
    digester, weight = Digester(), torch.nn.Parameter(torch.ones(5))
    before, weight.data = digester.digest([weight]), torch.zeros(5)
    assert digester.digest([weight]) == Digester().digest([torch.zeros(5)]) != before
