"""One router's `/status`, merged from those of its workers."""

from msgspec.structs import replace

from support.engines import run_engines
from support.routers import start_router
from warmfleet.api.status import merge_worker_statuses


async def test_merged_replica_is_down_only_if_every_worker_finds_it_down():
    def edit_status(problems, **fields):
        (pool,) = status.pools
        pools = [replace(pool, queued=2, replicas=[replace(pool.replicas[0], **fields)])]
        return replace(status, pools=pools, problems=problems)

    async with run_engines(1) as engines, start_router(engines) as router:
        status = router.router.fleet.get_status()
    hung = edit_status(["a"], state="down", health="hung", problem="no progress", in_flight=1)
    serving = edit_status(["a", "b"], in_flight=2)
    merged = merge_worker_statuses([hung, serving])
    (replica,) = merged.pools[0].replicas
    assert (replica.state, replica.health, replica.problem) == ("serving", "healthy", None)
    assert (replica.in_flight, merged.pools[0].queued, merged.problems) == (3, 4, ["a", "b"])
    assert merge_worker_statuses([hung, hung]).pools[0].replicas[0].health == "hung"


async def test_session_that_every_worker_mirrors_is_counted_once():
    def set_cache_value(**fields):
        (pool,) = status.pools
        pools = [replace(pool, replicas=[replace(pool.replicas[0], **fields)])]
        return replace(status, pools=pools)

    async with run_engines(1) as engines, start_router(engines) as router:
        status = router.router.fleet.get_status()
    restarted = set_cache_value(live_conversations=0, cache_worth_seconds=0.0)
    worker = set_cache_value(live_conversations=3, cache_worth_seconds=1.5)

    (replica,) = merge_worker_statuses([restarted, worker, worker]).pools[0].replicas

    assert (replica.live_conversations, replica.cache_worth_seconds) == (3, 1.5)
