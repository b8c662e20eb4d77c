"""The checksum in TensorFlow's files."""

from treefold.graph._left_out import from_extra


def checksum(data: bytes) -> bytes:
    """Compute a CRC-32C, masked as LevelDB masks it, in the four bytes that a file holds."""
    crc: int = from_extra("google_crc32c").value(data)
    return ((((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32).to_bytes(4, "little")
