"""What a rank may ask its launcher about a checkpoint folder, with each message's fields."""

ABOUT_FOLDERS: dict[str, dict[str, type]] = {
    "lock": {"folder": str},
    "memory_settings": {"size": int},
    "buffers": {"folder": str, "owner": int, "size": int},
    "release": {"folder": str},
    "may_write": {"folder": str},
    "diverged": {"folder": str, "during": int},
    # With several nodes.
    "place": {"folder": str, "world": int, "ranks": list},
    "holdings": {"folder": str, "with_retired": bool},
    "borrow": {"folder": str, "address": str, "port": int, "stamp": int, "owner": int},
    "settled": {"folder": str, "stamp": int},
}
