"""The widths at which weights are stored. The kernel library mirrors this table."""

from dataclasses import dataclass
from typing import Literal

Encoding = Literal["binary", "ternary", "ternary2", "int4", "int8"]


@dataclass(frozen=True)
class WeightFormat:
    """A set of codes and their packing.

    A code's position in `levels` is written as `planes` digits in `base`. A row holds one plane
    after another, the least significant first, and each plane starts on a new byte.
    """

    name: Encoding
    levels: range
    base: int
    digits_per_byte: int
    planes: int = 1
    #: The first version of the ONNX format that has it.
    version: int = 1

    @property
    def bits(self) -> float:
        return 8 * self.planes / self.digits_per_byte

    def row_bytes(self, length: int) -> int:
        return self.planes * -(-length // self.digits_per_byte)

    def layer_bytes(self, rows: int, length: int, floats_per_row: int = 1) -> int:
        """Packed codes, and each row's float32 scales and bias."""
        return rows * (self.row_bytes(length) + 4 * floats_per_row)


#: From narrow to wide. `int8` alone is stored in two's complement.
WEIGHT_FORMATS: dict[Encoding, WeightFormat] = {
    row.name: row
    for row in (
        WeightFormat("binary", range(-1, 2, 2), base=2, digits_per_byte=8),
        WeightFormat("ternary", range(-1, 2), base=3, digits_per_byte=5),
        WeightFormat("ternary2", range(-4, 5), base=3, digits_per_byte=5, planes=2, version=2),
        WeightFormat("int4", range(-7, 8), base=16, digits_per_byte=2, version=2),
        WeightFormat("int8", range(-127, 128), base=256, digits_per_byte=1),
    )
}
