"""Runs inside vLLM's CPU build, which refuses to offload. Only the device copy is replaced."""

import time

import torch
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.shared_offload_region import SharedOffloadRegion
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec


class HostCopyWorker(OffloadingWorker):
    """Copies pages synchronously. It needs one cache group, and one block for each chunk."""

    def __init__(self, caches, region):
        self.region, self.results = region, []
        self.page_pairs = [
            (
                each.tensor.view(torch.int8).view(-1, each.page_size_bytes),
                region.create_next_worker_view(each.page_size_bytes),
            )
            for each in caches.tensors
        ]

    def submit_store(self, job_id, source, target):
        return self._copy_pages(job_id, self.page_pairs, source, target)

    def submit_load(self, job_id, source, target):
        return self._copy_pages(job_id, [pair[::-1] for pair in self.page_pairs], source, target)

    def get_finished(self):
        results, self.results = self.results, []
        return results

    def wait(self, job_ids):
        pass

    def shutdown(self):
        self.page_pairs.clear()
        self.region.cleanup()

    def _copy_pages(self, job_id, page_pairs, source, target):
        started_at, size_bytes = time.monotonic(), 0
        source_ids, target_ids = source.block_ids.tolist(), target.block_ids.tolist()
        for source_pages, target_pages in page_pairs:
            target_pages[target_ids] = source_pages[source_ids]
            size_bytes += len(source_ids) * source_pages.shape[1]
        self.results.append(TransferResult(job_id, True, size_bytes, time.monotonic() - started_at))
        return True


class HostCopySpec(TieringOffloadingSpec):
    def get_worker(self, kv_caches):
        region = SharedOffloadRegion(
            engine_id=self.config.engine_id,
            num_chunks=self.num_chunks,
            rank=0,
            kv_bytes_per_chunk=self.kv_bytes_per_chunk,
            cpu_page_size=self.cpu_page_size_per_worker,
        )
        return HostCopyWorker(kv_caches, region)
