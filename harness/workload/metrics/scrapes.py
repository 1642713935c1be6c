"""Scrapes of a server's counters, from dumps or from its URL."""

import http.client
import math
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener

from prometheus_client.parser import text_string_to_metric_families

from harness.text_file import open_bytes, read_text
from harness.workload.formats.plain_text import is_metrics
from harness.workload.limits import check_limit
from harness.workload.metrics.names import COUNTERS, PROCESS_START
from splitserve.errors import BadInput, RunFailed
from splitserve.runtime.api_key import KEY_VARIABLE, api_keys

Labels = frozenset[tuple[str, str]]
Counts = dict[tuple[str, Labels], float]

MAX_BYTES, MAX_DUMPS = 2**26, 5000
_TIMEOUT_S = 20
_URL = re.compile(r"https?://", re.IGNORECASE)
_NAME = re.compile(r"[\w:]*")
_UNIX_TIME = re.compile(r"(?<!\d)([12]\d{9})(\d{3})?(?!\d)")
_DATE_AND_TIME = re.compile(r"(?<!\d)(20\d\d)" + r"\D?(\d\d)" * 5 + r"(?!\d)")


@dataclass
class Scrape:
    origin: str  # the URL or the folder: those of two origins are of two servers
    time_s: float
    clock: str  # what the time was read from
    counts: Counts = field(default_factory=dict)
    started_s: float | None = None  # of the server's process


def is_url(text: str) -> bool:
    return bool(_URL.match(text))


def dumps_in(source: str) -> list[Path]:
    """Of a dump, a folder of them, or several with commas between. None if it is anything else."""
    whole = os.path.expanduser(source)
    parts = [whole] if os.path.exists(whole) else [*map(os.path.expanduser, source.split(","))]
    found: list[Path] = []
    for path in map(Path, filter(None, parts)):
        inside = islice(path.rglob("[!.]*"), 2 * MAX_DUMPS) if os.path.isdir(path) else [path]
        files = sorted(filter(os.path.isfile, inside))
        if any(".json" in file.name for file in files if file != path):  # a log, or results
            return []
        if not (dumps := [*filter(_is_dump, files)]):
            if found:
                raise BadInput(f"{path} is no dump of metrics")
            return []
        found += dumps
    check_limit(len(found), MAX_DUMPS, "dumps")
    return list(dict.fromkeys(found))


def _is_dump(path: Path) -> bool:
    try:
        with open_bytes(path) as file:
            head = file.read(8192)
    except Exception:  # whatever reads it next says what is wrong with it
        return False
    # Names and numbers are ASCII, so this much also reads the wide encodings.
    return is_metrics(head.replace(b"\0", b"").decode("ascii", "ignore"))


def read_dump(path: Path) -> list[Scrape]:
    text, origin = read_text(path, MAX_BYTES), str(path.absolute().parent)
    time_s, clock = _time_in(path.name), "the files' names"
    if time_s is None:
        time_s, clock = path.stat().st_mtime, "the files' modification times"
    try:
        return list(_scrapes_in(text, Scrape(origin, time_s, clock)))
    except BadInput as error:
        raise BadInput(f"{path.name}: {error}") from error


def _time_in(name: str) -> float | None:
    if unix := _UNIX_TIME.search(name):
        return float(f"{unix[1]}.{unix[2] or 0}")
    try:
        date = _DATE_AND_TIME.search(name)
        return (
            datetime.strptime("".join(date.groups()), "%Y%m%d%H%M%S").timestamp() if date else None
        )
    except ValueError:
        return None


def scrape(url: str) -> Scrape:
    """A server's root, or its /v1, stands for its /metrics."""
    try:
        parts = urlsplit(url)
        if "@" in parts.netloc:
            raise BadInput(f"a URL takes no password: set {KEY_VARIABLE}, or give dumps")
        if parts.path.rstrip("/") in ("", "/v1"):
            parts = parts._replace(path="/metrics")
        request = Request(parts.geturl())
        for key in api_keys()[:1]:
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        # Around any proxy, so that only the server is sent the key.
        with build_opener(ProxyHandler({})).open(request, timeout=_TIMEOUT_S) as answer:
            time_s, body = time.time(), answer.read(MAX_BYTES + 1)
    except HTTPError as error:
        hint = f": set {KEY_VARIABLE} to its API key" * (error.code in (401, 403))
        raise BadInput(f"it answers with status {error.code}{hint}") from error
    except BadInput:
        raise
    except (ValueError, http.client.InvalidURL) as error:
        raise BadInput("it is not a valid URL") from error
    except (OSError, http.client.HTTPException) as error:
        reason = getattr(error, "reason", error)
        raise RunFailed(f"cannot reach {without_secrets(url)}: {reason}") from error
    check_limit(len(body), MAX_BYTES, "bytes")
    *_, last = _scrapes_in(
        body.decode(errors="replace"), Scrape(url, time_s, "this machine's clock")
    )
    return last


def without_secrets(source: str) -> str:
    """A URL's query or password may be one, and our messages are stored."""
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", source) if is_url(source) else source


def _scrapes_in(text: str, scrape: Scrape) -> Iterator[Scrape]:
    """Scrapes may follow one another in one text. A series that comes again begins the next."""
    # The parser takes timestamps for milliseconds, which in OpenMetrics are seconds.
    time_scale = 1000 if text.rstrip().endswith("# EOF") else 1
    seen: set[tuple[str, Labels]] = set()
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        name = _NAME.match(line)
        if not name or not (name[0] in COUNTERS or name[0] == PROCESS_START):
            continue
        try:
            [[sample]] = (family.samples for family in text_string_to_metric_families(line))
            labels = dict(sample.labels)
            if sample.name.endswith("_bucket"):
                labels["le"] = str(float(labels["le"]))
            if not 0 <= sample.value < 2**63 or math.isnan(float(labels.get("le", 0))):
                raise ValueError
        except (ValueError, LookupError) as error:
            raise BadInput(f"line {number} is no counter in Prometheus's text format") from error
        if (series := (sample.name, frozenset(labels.items()))) in seen:
            yield scrape
            scrape, seen = Scrape(scrape.origin, scrape.time_s, scrape.clock), set()
        seen.add(series)
        if isinstance(sample.timestamp, float):
            scrape.time_s, scrape.clock = sample.timestamp * time_scale, "the samples' timestamps"
        if sample.name != PROCESS_START:
            scrape.counts[series] = sample.value
        elif not labels:  # with labels, it is of one of many processes that Prometheus gathered
            scrape.started_s = sample.value
    yield scrape
