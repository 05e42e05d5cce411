"""The cache blocks of a compiled paged-attention graph, in the memory of its device."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

import openvino as ov

from ovbatch_worker.engines.device import Device
from ovbatch_worker.engines.language.graph_split import CACHE_PREFIXES


class KvCache:
    """The layout and the number type are the compiled model's own: they differ from device to device."""

    def __init__(self, compiled: ov.CompiledModel, request: ov.InferRequest, tokens: int, device: Device) -> None:
        ports = [port for port in compiled.inputs if port.any_name.startswith(CACHE_PREFIXES)]
        # A value cache is [blocks, heads, tokens, head size] everywhere. A GPU transposes the key cache.
        self.block_size: int = compiled.input("value_cache.0").partial_shape[2].get_length()
        self.block_count = -(-tokens // self.block_size)
        self.padding_block = self.block_count  # one more, which no sequence uses
        self._threads = ThreadPoolExecutor(device.thread_count)
        self._tensors = []
        for port in ports:
            shape = ov.Shape([self.block_count + 1, *(size.get_length() for size in list(port.partial_shape)[1:])])
            tensor = device.allocate(port.element_type, shape)
            request.set_tensor(port.any_name, tensor)
            self._tensors.append(tensor)

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copies each (source, target) block in every layer."""
        if pairs and not isinstance(self._tensors[0], ov.RemoteTensor):
            # The targets are mostly untouched memory, which a virtual machine takes seconds a gigabyte to provide.
            list(self._threads.map(partial(_copy_on_host, pairs), self._tensors))
        else:
            for (source, target), tensor in product(pairs, self._tensors):
                _device_block(tensor, source).copy_to(_device_block(tensor, target))


def _copy_on_host(pairs: Sequence[tuple[int, int]], tensor: ov.Tensor) -> None:
    blocks = tensor.data
    for source, target in pairs:
        blocks[target] = blocks[source]


def _device_block(tensor: ov.RemoteTensor, index: int) -> ov.RemoteTensor:
    _, *rest = tensor.get_shape()
    return ov.RemoteTensor(tensor, ov.Coordinate([index, *(0 for _ in rest)]), ov.Coordinate([index + 1, *rest]))
