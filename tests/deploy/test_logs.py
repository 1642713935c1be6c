import asyncio
import os

from deploy.supervisor.logs import MAX_LOG_BYTES, Log


def test_a_log_is_bounded_and_keeps_the_newest_lines(tmp_path):
    log, lines = Log(tmp_path / "worker.log"), (b"x" * 99 + b"\n") * 1000
    for _ in range(200):
        log.data_received(lines)
    log.data_received(b"y" * 10**7)
    log.data_received(b"\nValueError: out of memory\nshutting down")
    log.connection_lost(None)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 2 * MAX_LOG_BYTES + 10**6
    assert log.path.read_text().endswith("shutting down\n")
    assert log.last_error() == "ValueError: out of memory"


def test_lines_that_trickle_in_are_all_kept(tmp_path):
    async def trickle():
        log, (reading, writing) = Log(tmp_path / "worker.log"), os.pipe()
        await asyncio.get_running_loop().connect_read_pipe(lambda: log, os.fdopen(reading))
        for number in range(30):
            os.write(writing, b"line %d\n" % number)
            await asyncio.sleep(0.005)
        os.close(writing)
        await asyncio.wait_for(log.ended.wait(), 10)
        return log.path.read_text()

    assert asyncio.run(trickle()).splitlines() == [f"line {number}" for number in range(30)]
