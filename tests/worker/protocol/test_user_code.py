"""Which files are the user's own code."""

from ft_worker.protocol.user_code import is_user_file


def test_a_library_is_known_by_pythons_own_folder_names():
    folders = "site-packages", "dist-packages", "my-packages"
    assert [is_user_file(f"/home/me/{each}/model.py") for each in folders] == [False, False, True]
