"""SageMaker's GPU instance types."""

from dataclasses import dataclass

from carpool.platform.units import MIB


@dataclass(frozen=True)
class Instance:
    """An instance type and its GPUs. `gpu_bytes` is the memory of each one."""

    name: str
    gpu: str
    gpu_bytes: int
    gpus: int

    @property
    def has_bfloat16(self) -> bool:
        return self.gpu != "T4"


# These map the N of ml.FAMILY.Nxlarge to the number of GPUs at that size.
_G4 = {1: 1, 2: 1, 4: 1, 8: 1, 16: 1, 12: 4}
_G5 = {**_G4, 24: 4, 48: 8}
_G7 = {2: 1, 4: 1, 8: 1, 12: 2, 24: 4, 48: 8}

_FAMILIES = (
    ("g4dn", "T4", 16_384, _G4),
    ("g5", "A10G", 22_888, _G5),
    ("g6", "L4", 22_888, _G5),
    ("g6e", "L40S", 45_776, _G5),
    ("g7", "RTX PRO 4500", 32_768, _G7),
    ("g7e", "RTX PRO 6000", 98_304, _G7),
    ("p4d", "A100", 40_960, {24: 8}),
    ("p4de", "A100", 81_920, {24: 8}),
    ("p5", "H100", 81_920, {4: 1, 48: 8}),
    ("p5e", "H200", 144_384, {48: 8}),
    ("p5en", "H200", 144_384, {48: 8}),
)

INSTANCES = [
    Instance(f"ml.{family}.{size if size > 1 else ''}xlarge", gpu, mebibytes * MIB, gpus)
    for family, gpu, mebibytes, sizes in _FAMILIES
    for size, gpus in sizes.items()
]
