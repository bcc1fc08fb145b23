"""State on disk, in the format of torch's DCP. `manifest` and `folder` do not import torch."""
