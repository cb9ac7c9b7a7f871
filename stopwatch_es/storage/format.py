"""The interface of a serialization format for weights."""

from abc import ABC, abstractmethod
from functools import partial
from typing import BinaryIO

from .._errors import CheckpointError
from ..weights.copier import Copier
from ..weights.tree import Weights
from . import zip_archive


class Format(ABC):
    """Copies, writes and reads one type of weights. A monitor passes its format to its saver.

    Attributes:
        suffix: The format's usual file suffix, which is also stored in each file's metadata.
        copier: Copies this type of weights to host memory.
    """

    suffix: str
    copier = Copier()

    def copy(self, weights: Weights) -> Weights:
        """Copy weights to host memory.

        Args:
            weights: The weights, on any device.

        Returns:
            A copy that shares no memory with `weights`.
        """
        return self.copier.copy(weights)

    def write(self, weights: Weights, file: BinaryIO) -> None:
        """Check weights and write them to a file, with checksums.

        Args:
            weights: The weights, on any device.
            file: A binary file that is open for writing. It need not be seekable.

        Raises:
            TypeError: If the format cannot store the type of a key or leaf.
            ValueError: If the weights would not be read back unchanged.
        """
        self.check(weights)
        zip_archive.write_archive(partial(self.dump, weights), file.write, {})

    def read(self, file: BinaryIO) -> Weights:
        """Verify and read a file that `write` wrote.

        Args:
            file: A seekable binary file that is open for reading.

        Returns:
            The weights, in host memory.

        Raises:
            CheckpointError: If the file is corrupt or truncated.
        """
        if not zip_archive.is_intact(file):
            raise CheckpointError("file is corrupt or truncated: its contents do not match their checksums")
        file.seek(0)
        return self.parse(file)

    @abstractmethod
    def check(self, weights: Weights) -> None:
        """Check that `read` would return these weights unchanged.

        Args:
            weights: The weights, on any device.

        Raises:
            TypeError: If the format cannot store the type of a key or leaf.
            ValueError: If the weights would not be read back unchanged.
        """

    @abstractmethod
    def dump(self, weights: Weights, file: BinaryIO) -> None:
        """Serialize weights as an uncompressed zip archive.

        Args:
            weights: Weights that passed `check`, on any device.
            file: A binary stream that is not seekable.
        """

    @abstractmethod
    def parse(self, file: BinaryIO) -> Weights:
        """Deserialize the archive that `dump` wrote, without verifying it.

        Args:
            file: A seekable binary file that is open for reading.

        Returns:
            The weights, in host memory.
        """
