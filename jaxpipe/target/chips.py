"""The figures of the chips that have names, as keywords of `Hardware`.

Peaks of arithmetic and links are the makers'. Capacities and bandwidths of memory were checked
against XLA's descriptions of GPUs and JAX's of TPUs. The network and the host vary with the server.
"""

import re
from typing import Any

HardwareFields = dict[str, Any]

GIB = 2**30

_GPU: HardwareFields = {
    "platform": "gpu",
    "float32_speed": 0.5,
    "tile": 64,
    "wave": 2**20,
    # The shares and the latencies are one set that suits the published runs on A100s.
    "sustained_flops": 0.82,
    "sustained_memory": 0.9,
    "sustained_links": 0.6,
    "sustained_network": 0.4,
    "overlap": 0.2,
    "kernel_latency": 6e-6,
    "link_latency": 8e-6,
    "network_latency": 15e-6,
    "hop_latency": 2.2e-6,  # NCCL's tuning.cc has 1.9 within a node, and 4 for every eighth hop.
    "runtime_memory": 1.0 * GIB,
    "communicator_memory": 0.7 * GIB,  # As measured on A100s in NVIDIA/nccl#964.
}

_HOPPER = _GPU | {"float8_speed": 2.0, "host_bandwidth": 50e9, "overlap": 0.85}
"""And later ones: 8-bit floats, and PCIe 5. A collective slows the kernels beside it by 15%."""

_SWITCHED = _HOPPER | {
    # An H100's power holds large matmuls to about 700 TFLOP/s. Its kernels move about 2.8 TB/s.
    "sustained_flops": 0.73,
    "sustained_memory": 0.84,
    "kernel_latency": 2e-6,
    "workspace_memory": 2**25,
    # As NCCL's own benchmarks reach with large messages: 360 GB/s by NVSwitch, 45 by InfiniBand.
    "sustained_links": 0.8,
    "sustained_network": 0.9,
    # The eight of a 3-axis pipeline then take the 7 GB that verl-project/verl#6408 found on H100s.
    "communicator_memory": 0.8 * GIB,
}

_NVL72 = _SWITCHED | {"node_size": 72, "host_bandwidth": 200e9, "host_memory": 240e9}
"""A rack is one NVLink domain, and two chips share a Grace CPU."""

_TPU: HardwareFields = {
    "platform": "tpu",
    "tile": 128,
    # The shares of a chip's peaks follow the compiler's estimates for a v5p. The rest is assumed.
    "sustained_flops": 0.9,
    "sustained_memory": 0.4,
    "sustained_links": 0.8,
    "sustained_network": 0.8,
    "kernel_latency": 1e-6,
    "link_latency": 3e-6,
    "network_latency": 50e-6,
}

_V4 = _TPU | {"node_size": 4096, "torus_dims": 3}
_V5E = _TPU | {"node_size": 256, "torus_dims": 2}
_V5P = _TPU | {"node_size": 8960, "torus_dims": 3}
_V6E = _V5E | {"tile": 256}
_TPU7X = _V5P | {"node_size": 2 * 9216, "tile": 256, "float8_speed": 2.0}
"""JAX shows a chip as two devices, so all figures are those of half a chip."""

_TPU7X |= {"runtime_memory": 1.25 * GIB}  # The compiler's limit is 94.75 of the 96 GiB.

_COLUMNS = (
    "flops",
    "vector_flops",
    "memory",
    "capacity",
    "memory_bandwidth",
    "link_bandwidth",
    "network_bandwidth",
)

# A card's link is its PCIe slot. An NVLink bridge joins only a few cards, and isn't counted.
# fmt: off
_TABLE: dict[str, tuple[HardwareFields, tuple[float, ...]]] = {
    "a100":      (_GPU,      (312e12,    19.5e12, 80e9,    85.1e9,  2.0e12,   300e9, 25e9)),
    "a100-40gb": (_GPU,      (312e12,    19.5e12, 40e9,    42.3e9,  1.555e12, 300e9, 25e9)),
    "a100-pcie": (_GPU,      (312e12,    19.5e12, 80e9,    85.1e9,  1.935e12, 32e9,  12.5e9)),
    "l40s":      (_HOPPER,   (362e12,    91.6e12, 47.7e9,  47.7e9,  0.864e12, 32e9,  12.5e9)),
    "h100":      (_SWITCHED, (990e12,    67e12,   80e9,    84.9e9,  3.35e12,  450e9, 50e9)),
    "h100-pcie": (_HOPPER,   (756e12,    51e12,   80e9,    84.9e9,  2.04e12,  64e9,  25e9)),
    "h100-nvl":  (_HOPPER,   (835e12,    60e12,   94e9,    99.9e9,  3.9e12,   64e9,  25e9)),
    "h200":      (_SWITCHED, (990e12,    67e12,   141e9,   150.1e9, 4.8e12,   450e9, 50e9)),
    "h200-nvl":  (_HOPPER,   (835e12,    60e12,   141e9,   150.1e9, 4.8e12,   64e9,  25e9)),
    "b200":      (_SWITCHED, (2250e12,   75e12,   191.5e9, 191.5e9, 7.67e12,  900e9, 50e9)),
    "b300":      (_SWITCHED, (2250e12,   77e12,   287.4e9, 287.4e9, 7.67e12,  900e9, 100e9)),
    "gb200":     (_NVL72,    (2500e12,   80e12,   197.9e9, 197.9e9, 7.93e12,  900e9, 50e9)),
    "gb300":     (_NVL72,    (2500e12,   80e12,   297e9,   297e9,   7.93e12,  900e9, 100e9)),
    "v4":        (_V4,       (275e12,    4e12,    32e9,    34.4e9,  1.2e12,   45e9,  6.25e9)),
    "v5e":       (_V5E,      (197e12,    6e12,    16e9,    17.2e9,  0.82e12,  45e9,  3.125e9)),
    "v5p":       (_V5P,      (459e12,    14e12,   96e9,    103e9,   2.8e12,   90e9,  6.25e9)),
    "v6e":       (_V6E,      (920e12,    7e12,    32e9,    34.4e9,  1.6e12,   90e9,  12.5e9)),
    "tpu7x":     (_TPU7X,    (1153.5e12, 7e12,    103e9,   103e9,   3.7e12,   45e9,  6.25e9)),
}
# fmt: on

CHIPS: dict[str, HardwareFields] = {
    name: {"name": name} | family | dict(zip(_COLUMNS, row, strict=True))
    for name, (family, row) in _TABLE.items()
}
CHIPS["l40s"]["host_bandwidth"] = 25e9  # It has PCIe 4.

_A100_40GB = {name: CHIPS["a100-40gb"][name] for name in ("memory", "capacity", "memory_bandwidth")}

_DEVICE_KINDS = {
    r"\bGH200.*144G": CHIPS["h200"],
    r"\bGH200\b": CHIPS["h100"] | {"memory": 96e9},  # The gigabytes in its name are the host's.
    r"\bA100.PCIe.40GB": CHIPS["a100-pcie"] | _A100_40GB,
    r"\bA100.*PCIe": CHIPS["a100-pcie"],
    r"\bA100.*40GB": CHIPS["a100-40gb"],
    r"\bA100\b": CHIPS["a100"],
    r"\bL40S\b": CHIPS["l40s"],
    r"\bH100.*PCIe": CHIPS["h100-pcie"],
    r"\bH100.NVL\b": CHIPS["h100-nvl"],
    r"\bH100\b": CHIPS["h100"],
    r"\bH200.NVL\b": CHIPS["h200-nvl"],
    r"\bH200\b": CHIPS["h200"],
    r"\bB200\b": CHIPS["b200"],
    r"\bB300\b": CHIPS["b300"],
    r"\bGB200\b": CHIPS["gb200"],
    r"\bGB300\b": CHIPS["gb300"],
    r"TPU v4$": CHIPS["v4"],
    r"TPU v5 ?(lite|e)": CHIPS["v5e"],
    r"TPU v5p?$": CHIPS["v5p"],
    r"TPU v6 ?(lite|e)": CHIPS["v6e"],
    r"TPU7x?$": CHIPS["tpu7x"],
}
"""The first pattern that is found in a device's kind says what it is."""


def figures_of(device_kind: str) -> HardwareFields | None:
    """The chip that JAX calls `device_kind`. A MIG instance is only a part of one, and unknown."""
    for pattern, figures in _DEVICE_KINDS.items():
        if re.search(pattern, device_kind, re.IGNORECASE):
            return None if "MIG" in device_kind else figures
    return None


def is_card(device_kind: str) -> bool:
    """Whether a GPU is of a family that has only its PCIe slot for a link."""
    return bool(re.search(r"PCI[eE]|RTX|GeForce|\b(T4|L\d+|A\d\d?G?)\b", device_kind))
