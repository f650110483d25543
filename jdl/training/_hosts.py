"""The devices and the processes of a run. Every process makes the same calls here, in the same order."""

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jdl._base.errors import DataError, JdlError

T = TypeVar("T")


class Hosts:
    def __init__(self, devices: int | None) -> None:
        self.index = jax.process_index()
        self.count = jax.process_count()
        available = jax.devices()
        if devices is not None and (devices > len(available) or (self.count > 1 and devices != len(available))):
            must = "all" if self.count > 1 else "at most"
            raise JdlError(f"train: devices={devices}, but this run can use {must} {len(available)}")
        self.devices = sorted(available, key=lambda device: device.process_index)[:devices]
        # With one device there is no mesh, since the CPU kernels do not run on one.
        mesh = Mesh(np.array(self.devices), ("batch",))
        several = len(self.devices) > 1
        self.replicated = NamedSharding(mesh, PartitionSpec()) if several else None
        self._split = NamedSharding(mesh, PartitionSpec("batch")) if several else None

    def replicate(self, tree: T) -> T:
        return _placed(tree, self.replicated)

    def shard(self, tree: T) -> T:
        """Joins this host's part of a batch with the others' into one sharded batch."""
        return _placed(tree, self._split)

    def highest(self, *values: float) -> list[float]:
        return self.gather(np.array([values], np.float32)).max(0).tolist() if self.count > 1 else list(values)

    def gather(self, rows: np.ndarray) -> np.ndarray:
        """Concatenates every host's rows. Each host must give the same number."""
        return multihost_utils.process_allgather(rows, tiled=True) if self.count > 1 else rows

    def join(self, rows: np.ndarray) -> np.ndarray:
        counts = self.gather(np.array([len(rows)]))
        padded = np.zeros((1 << int(counts.max()).bit_length(), *rows.shape[1:]), rows.dtype)  # few shapes to compile
        padded[: len(rows)] = rows
        return self.gather(padded)[(np.arange(len(padded)) < counts[:, None]).ravel()]

    def share(self, text: str) -> str:
        """Returns the first host's text on every host."""
        data = np.frombuffer(text.encode(errors="surrogatepass") if self.index == 0 else b"", np.uint8)
        return self.join(data).tobytes().decode(errors="surrogatepass")

    def share_arrays(self, tree: T) -> T:
        return multihost_utils.broadcast_one_to_all(tree) if self.count > 1 else tree

    def on_first(self, action: Callable[[], T]) -> T | None:
        """Runs the action on the first host, which alone uses the run's folder. If it fails, all hosts raise."""
        if self.count == 1:
            return action()
        result = None
        reason = ""
        try:
            result = action() if self.index == 0 else None
        except JdlError as error:
            reason = str(error)
        if reason := self.share(reason):
            raise JdlError(reason)
        return result

    def on_each(self, action: Callable[[], T]) -> T:
        """Runs the action on every host's own share of the data. If one share is faulty, all hosts raise."""
        if self.count == 1:
            return action()
        try:
            result = action()
            reason = ""
        except DataError as error:
            reason = f"{error} "
        if self.highest(bool(reason))[0]:
            reasons = self.join(np.frombuffer(reason.encode(errors="replace"), np.uint8))
            raise DataError(reasons.tobytes().decode().strip())
        return result


def _placed(tree: T, sharding: NamedSharding | None) -> T:
    if sharding is None:
        return jax.device_put(tree)
    return jax.tree.map(lambda leaf: jax.make_array_from_process_local_data(sharding, np.asarray(leaf)), tree)
