"""The cards that plans must suit, as their runtimes describe them."""

from typing import NamedTuple


class Card(NamedTuple):
    """The fields of `Card` in csrc/hip/platform/cards.h."""

    architecture: str
    multiprocessors: int
    shared_bytes: int = 64 << 10
    cluster_blocks: int = 1
    chiplets: int = 1

    @property
    def is_amd(self):
        return self.architecture.startswith("gfx")

    @property
    def wave_size(self):
        return 64 if self.architecture.startswith("gfx9") else 32


CARDS = {
    "MI50": Card("gfx906", 60),
    "MI100": Card("gfx908", 120),
    "MI250": Card("gfx90a:sramecc+:xnack-", 104),
    "MI300X": Card("gfx942:sramecc+:xnack-", 304, chiplets=8),
    "MI300X-partition": Card("gfx942:sramecc+:xnack-", 38),
    "MI300A": Card("gfx942:sramecc+:xnack+", 228, chiplets=6),
    "MI355X": Card("gfx950:sramecc+:xnack-", 256, 160 << 10, chiplets=8),
    "Vega64": Card("gfx900:xnack-", 64),
    "Ryzen5700G": Card("gfx90c:xnack-", 8),
    "Ryzen7950X": Card("gfx1036", 1),
    "RX6800": Card("gfx1030", 30),
    "RX7600": Card("gfx1102", 16),
    "RX7800": Card("gfx1101", 30),
    "RX7900": Card("gfx1100", 48),
    "RX9060": Card("gfx1200", 16),
    "RX9070": Card("gfx1201", 32),
    "A100": Card("8.0", 108, 163 << 10),
    "RTX3090": Card("8.6", 82, 99 << 10),
    "A10": Card("8.6", 72, 99 << 10),
    "RTX4090": Card("8.9", 128, 99 << 10),
    "L40S": Card("8.9", 142, 99 << 10),
    "L4": Card("8.9", 58, 99 << 10),
    "H100": Card("9.0", 132, 227 << 10, 8),
    "H100-partition": Card("9.0", 16, 227 << 10, 3),
    "H100-with-code-for-8.0": Card("8.0+PTX", 132, 227 << 10),
    "B200": Card("10.0", 148, 227 << 10, 8),
    "B200-with-code-for-9.0": Card("9.0+PTX", 148, 227 << 10, 8),
    "RTX5090-with-code-for-9.0": Card("9.0+PTX", 170, 99 << 10, 8),
    "RTX5090": Card("12.0", 170, 99 << 10, 8),
    "RTX5090-without-clusters": Card("12.0", 170, 99 << 10),
}
