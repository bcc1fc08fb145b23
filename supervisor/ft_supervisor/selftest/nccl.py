"""Gives a rank its GPU. If there are more ranks than GPUs, it makes NCCL accept that."""

import os

import torch


def take_gpu() -> torch.device:
    """Make this rank's GPU the current device, and return it. Call it before the rank's first NCCL call."""
    # Sums in an NVSwitch may not repeat, and torch's deterministic mode excludes NVLS but not NVLSTree.
    os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
    gpus = torch.cuda.device_count()
    if gpus < int(os.environ["LOCAL_WORLD_SIZE"]):
        # NCCL refuses two ranks of one host on one GPU. So each rank poses as a host, and they talk through sockets.
        os.environ["NCCL_HOSTID"] = f"rank-{os.environ['RANK']}"
        os.environ.update(NCCL_IB_DISABLE="1", NCCL_MNNVL_ENABLE="0", NCCL_NVLS_ENABLE="0")
        os.environ["NCCL_NET"] = "Socket"  # a site's plug-in, as for EFA, would be preferred
        if os.environ["LOCAL_WORLD_SIZE"] == os.environ["WORLD_SIZE"]:
            os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
    torch.cuda.set_device(device)
    torch.cuda.init()  # or a DeviceMesh would choose the device anew, by LOCAL_RANK
    return device
