"""CPU time and memory of a deployment's processes."""

import contextlib

import psutil


def cpu_s(pid):
    return sum(psutil.Process(pid).cpu_times()[:2])


def thread_cpu_s(pid):
    return {t.id: t.user_time + t.system_time for t in psutil.Process(pid).threads()}


def family_memory_bytes():
    """This process and all below it, with shared pages counted once."""
    total, own = 0, psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total
