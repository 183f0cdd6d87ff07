import os

import pytest

from hazehawk import memfd


def test_a_sealed_file_keeps_its_size_and_stays_writable():
    with open(memfd.create("slot"), "wb", buffering=0) as file:
        file.truncate(8)
        assert not memfd.cannot_shrink(file.fileno())
        memfd.seal_size(file.fileno())
        assert memfd.cannot_shrink(file.fileno())
        for size in (4, 16):
            with pytest.raises(PermissionError):
                file.truncate(size)
        assert file.write(b"12345678") == 8
        assert not os.get_inheritable(file.fileno())


def test_the_kernels_refusal_is_an_os_error():
    with pytest.raises(OSError, match="Invalid argument"):
        memfd.create("x" * 300)
