"""etcd's password reads the same however an editor has saved its file."""

import pytest

from ft_supervisor.config.rendezvous import password_in


@pytest.mark.parametrize("saved", [" pä ss", " pä ss\n", " pä ss\r\n", "\ufeff pä ss\r\n"])
def test_a_line_break_and_a_byte_order_mark_are_no_part_of_the_password(tmp_path, saved):
    (path := tmp_path / "password").write_bytes(saved.encode())
    assert password_in(str(path)) == " pä ss"
