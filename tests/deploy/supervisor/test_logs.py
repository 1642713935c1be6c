import time

from deploy.supervisor.log_writer import MAX_LOG_BYTES
from deploy.supervisor.logs import Log, start_log_writer


def logged(path, output):
    log = Log(path)
    log.data_received(start_log_writer(path).communicate(output)[0])
    return log


def test_a_log_is_bounded_and_keeps_the_newest_lines_though_nobody_reads_its_echo(tmp_path):
    with start_log_writer(tmp_path / "worker.log") as writer:
        writer.stdin.write((b"x" * 99 + b"\n") * 100_000 + b"y" * 10**7 + b"\nshutting down")
        writer.stdin.close()
        assert writer.wait(60) == 0
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 2 * MAX_LOG_BYTES + 10**6
    assert (tmp_path / "worker.log").read_text().endswith("shutting down\n")


def test_lines_that_trickle_in_are_all_kept(tmp_path):
    with start_log_writer(tmp_path / "worker.log") as writer:
        for number in range(30):
            writer.stdin.write(b"line %d\n" % number)
            writer.stdin.flush()
            time.sleep(0.005)
    assert (tmp_path / "worker.log").read_text().splitlines() == [f"line {n}" for n in range(30)]


def test_the_last_error_is_not_the_last_line(tmp_path):
    log = logged(tmp_path / "worker.log", b"ValueError: out of memory\nshutting down")
    assert log.last_error() == "ValueError: out of memory"


def test_an_engines_own_error_is_found_behind_health_checks_and_pointers_to_it(tmp_path):
    poll = b"ERROR tower_http::trace::on_failure: response failed classification=Status code: 503\n"
    cause = b"ValueError: no common block size\n" + b"  File x\n" * 60
    pointer = b"RuntimeError: Engine core initialization failed. See root cause above.\n"
    log = logged(tmp_path / "worker.log", cause + poll * 500 + pointer + poll)
    assert log.last_error() == "ValueError: no common block size"
    assert "503" not in log.path.read_text()
