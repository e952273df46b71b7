import pytest

from support.response_cache_cases import ResponseCacheCases, get_cache_layer


class TestInMemory(ResponseCacheCases):
    @pytest.fixture
    def store(self):
        return {}

    async def test_corrupt_entry_is_a_miss(self, start_cache):
        async with start_cache() as (_, harness):
            await get_cache_layer(harness)
            entries = harness.router.pipeline.services.response_cache.store._tenants["a"].entries
            for key, entry in list(entries.items()):
                entries[key] = entry.replace(b"assistant", b"assistent")
            assert [await get_cache_layer(harness), await get_cache_layer(harness)] == [
                None,
                "exact",
            ]
