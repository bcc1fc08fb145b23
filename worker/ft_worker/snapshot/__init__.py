"""State in shared memory, which outlives the ranks. `header` does not import torch.

A *replica* is a tensor that is the same on all ranks. A rank's *snapshot* has its share of the replicas and all the
rest of its state. A *record* is a snapshot without the replicas. It is complete together with the *rescue*, a buffer
into which one surviving rank copies all replicas after a fault. `writer` and `rescue` write these, at a step boundary
and after a fault, and `pool` finds them again.
"""
