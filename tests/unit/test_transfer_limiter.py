"""Large transfers have limited concurrency, but a slow site never blocks the others."""

import asyncio
import itertools

import pytest

from researcher.coordinator.transfer_limiter import TransferLimiter


def measure_peak_concurrency(size, sites, transfer):
    active, counts = set(), []

    async def run_transfer(site, limiter):
        async with limiter.semaphore:
            active.add(site)
            counts.append(len(active))
            await transfer()
            limiter.chunk_count += 1
            active.remove(site)

    async def run_transfers():
        with TransferLimiter(size, sites) as limiter:
            await asyncio.wait_for(
                asyncio.gather(*(run_transfer(s, limiter) for s in range(sites))), 60
            )

    asyncio.run(run_transfers())
    return max(counts)


def test_concurrency_is_limited_only_for_large_transfers(monkeypatch):
    monkeypatch.setattr("researcher.coordinator.transfer_limiter._IDLE_INTERVAL_SECONDS", 60)
    assert measure_peak_concurrency(2**24, 50, lambda: asyncio.sleep(0)) == 2
    assert measure_peak_concurrency(2**10, 50, lambda: asyncio.sleep(0)) == 50


@pytest.mark.parametrize("fast_count", [0, 5])
def test_limit_is_lifted_when_transfers_stall(fast_count):
    barrier, started = asyncio.Barrier(50 - fast_count), itertools.count()

    def transfer():
        return asyncio.sleep(0) if next(started) < fast_count else barrier.wait()

    assert measure_peak_concurrency(2**24, 50, transfer) == 50 - fast_count
