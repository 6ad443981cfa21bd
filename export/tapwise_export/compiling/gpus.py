"""The figures that XLA needs to compile for a GPU that is not there. They are those of XLA's own list."""

from typing import NamedTuple


class Gpu(NamedTuple):
    name: str
    """As the driver reports it."""
    capability: int
    cores: int
    fpus_per_core: int
    gigahertz: float
    memory: int
    bandwidth: int
    l2_cache: int
    shared_memory_per_core: int

    def description(self) -> str:
        """A GpuTargetConfigProto, as text."""
        extension = "ACCELERATED_FEATURES" if self.capability >= 9 else "NONE"
        figures = {
            "cuda_compute_capability": f"{{ major: {self.capability} feature_extension: {extension} }}",
            "core_count": self.cores,
            "fpus_per_core": self.fpus_per_core,
            "clock_rate_ghz": self.gigahertz,
            "device_memory_size": self.memory,
            "memory_bandwidth": self.bandwidth,
            "l2_cache_size": self.l2_cache,
            "shared_memory_per_core": self.shared_memory_per_core,
            "shared_memory_per_block_optin": self.shared_memory_per_core - 1024,
            **_COMMON,
        }
        device = " ".join(f"{key}: {value}" for key, value in figures.items())
        return (
            f'gpu_device_info {{ {device} }} platform_name: "CUDA" device_description_str: "{self.name}" '
            "dnn_version_info { major: 9 minor: 10 }"
        )


_COMMON = {
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 1 << 16,
    "registers_per_core_limit": 1 << 16,
    "shared_memory_per_block": 48 << 10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "runtime_version": '"12.8.0"',
    "dnn_version": '"9.10.0"',
}

GPUS = {
    "a100": Gpu("NVIDIA A100-SXM4-80GB", 8, 108, 64, 1.41, 85_100_068_864, 2039 * 10**9, 40 << 20, 164 << 10),
    "h100": Gpu(
        "NVIDIA H100 80GB HBM3", 9, 132, 128, 1.98, 84_942_979_072, 3352 * 10**9, 50 << 20, 228 << 10
    ),
    "h200": Gpu("NVIDIA H200", 9, 132, 128, 1.98, 151_397_597_184, 4800 * 10**9, 50 << 20, 228 << 10),
    "b200": Gpu("NVIDIA B200", 10, 148, 128, 1.965, 191_502_876_672, 7672 * 10**9, 132_644_864, 228 << 10),
}
