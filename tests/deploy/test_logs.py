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


def test_an_engines_own_error_is_found_behind_health_checks_and_pointers_to_it(tmp_path):
    log = Log(tmp_path / "worker.log")
    poll = b"ERROR tower_http::trace::on_failure: response failed classification=Status code: 503\n"
    log.data_received(b"ValueError: no common block size\n" + b"  File x\n" * 60 + poll * 500)
    log.data_received(b"RuntimeError: Engine core initialization failed. See root cause above.\n")
    log.data_received(poll)
    assert log.last_error() == "ValueError: no common block size"
    assert "503" not in log.path.read_text()
