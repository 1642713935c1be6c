"""Flags made from the spec's keys, so that the two cannot drift apart."""

import argparse
import os
import re
import sys
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

import msgspec
from msgspec import inspect

from harness.gpus import with_gpus
from splitserve.config.spec import Device, Spec
from splitserve.errors import BadInput

MODEL_KEYS = ("model", "checkpoint", "weights", "kv_dtype")
MACHINE_KEYS = ("device", "devices", "link", "calibration")
WORKLOAD_KEYS = ("workload", "columns", "shared_prefix", "max_output_tokens", "ignore_eos", "seed")
BOUND_KEYS = ("scenario", "ttft_ms", "tpot_ms", "percentile")
RUN_KEYS = ("min_duration_s", "min_queries")
LAYOUT_KEYS = ("layouts", "oversubscribe", "backend")
BACKEND_KEYS = (
    "router",
    "stock_mode",
    "stock_settings",
    "max_queued",
    "worker_python",
    "engine",
    "served_model_name",
    "tool_call_parser",
    "reasoning_parser",
)
ENGINE_KEYS = (
    "max_batch_size",
    "max_num_tokens",
    "max_seq_len",
    "block_size",
    "kv_blocks",
    "kv_fraction",
    "prefix_caching",
    "host_cache_gb",
    "stream_interval",
    "speculation",
    "draft_model",
    "acceptance",
    "hold_first_token",
)
NETWORK_KEYS = (
    "host",
    "port",
    "no_auth",
    "share_cache_between_users",
    "frontends",
    "routers",
    "etcd",
    "nats",
    "request_plane",
    "advertise",
    "namespace",
)
PLAN_KEYS = MODEL_KEYS + MACHINE_KEYS + WORKLOAD_KEYS + BOUND_KEYS + LAYOUT_KEYS + ENGINE_KEYS
DEPLOYMENT_KEYS = PLAN_KEYS + BACKEND_KEYS

# The headings of `--help`. A key that is under none stands among the command's own options.
_GROUPS = {
    "model": MODEL_KEYS,
    "hardware": (*MACHINE_KEYS, "price"),
    "workload": (*WORKLOAD_KEYS, "concurrency", "sessions"),
    "latency bounds": BOUND_KEYS,
    "length of a run": (*RUN_KEYS, "budget", "precision"),
    "layout and engine": (*LAYOUT_KEYS, "replicas"),
    "engine settings": ENGINE_KEYS,
    "serving": BACKEND_KEYS,
    "network": NETWORK_KEYS,
}
# A key that holds a list has a flag in the singular, which is repeated.
_SINGULAR = {"layouts": "layout", "columns": "column", "stock_settings": "stock_setting"}
_PREFIX = "spec_key_"


class _LastValue(argparse.Action):
    """A script may override a flag by repeating it, but never in silence."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        args: argparse.Namespace,
        value: Any,
        flag: Any = None,
    ) -> None:
        if (earlier := getattr(args, self.dest)) not in (None, value):
            if self.dest == _PREFIX + "workload" and _are_metrics(earlier, value):
                value = f"{earlier},{value}"
            else:
                twice = f"{flag} is given twice, as {earlier} and as {value}"
                print(f"warning: {twice}: the last is used", file=sys.stderr)
        setattr(args, self.dest, value)


def _are_metrics(*sources: str) -> bool:
    """All URLs or all dumps, which are then read together."""
    from harness.workload.metrics.scrapes import dumps_in, is_url

    return all(map(is_url, sources)) or all(map(dumps_in, sources))


def add_spec_arguments(parser: argparse.ArgumentParser, keys: Iterable[str]) -> None:
    """Add the optional spec file, and a flag for each of `keys`."""
    parser.add_argument("spec", nargs="?", type=Path, help="a TOML spec; flags override its keys")
    info = inspect.type_info(Spec)
    assert isinstance(info, inspect.StructType)
    fields = {field.name: field for field in info.fields}
    groups: dict[str, argparse._ArgumentGroup] = {}
    for title, members in _GROUPS.items():  # one that stays empty is not shown
        groups |= dict.fromkeys(members, parser.add_argument_group(title))
    for key in dict.fromkeys(keys):
        options: dict[str, Any] = {"action": _LastValue, "dest": _PREFIX + key, "default": None}
        options |= _options(fields[key])
        if key == "no_auth":  # it has no negation
            options["action"] = "store_true"
        if key == "device":
            options |= {"action": "append", "type": _device, "choices": None, "metavar": "KIND[:N]"}
            options["help"] = (
                f"{', '.join(get_args(Device))} (default: cpu); to mix kinds, repeat it with counts"
            )
        groups.get(key, parser).add_argument(_flag(key), **options)


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON document on stdout")


def add_state_dir_argument(parser: argparse.ArgumentParser) -> None:
    state_home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    parser.add_argument(
        "--state-dir",
        type=Path,
        default=state_home / "splitserve",
        metavar="DIR",
        help="holds a deployment's socket and logs (default: ~/.local/state/splitserve)",
    )


def add_autoscale_arguments(parser: argparse.ArgumentParser, flag: str, **options: Any) -> None:
    """`flag` is the one that asks for autoscaling."""
    group = parser.add_argument_group("autoscaling", "--devices is the most that it may use.")
    group.add_argument(flag, **options)
    group.add_argument("--min-devices", type=int, metavar="N", help="the fewest that it may use")
    group.add_argument(
        "--start-s",
        type=float,
        metavar="N",
        help="seconds from asking for a worker until it serves (default: the engine's usual)",
    )


def refuse_autoscale_arguments(args: argparse.Namespace, flag: str) -> None:
    for name in ("min_devices", "start_s"):
        if getattr(args, name) is not None:
            raise BadInput(f"{_flag(name)} is for autoscaling: give {flag} too")


def spec_from(args: argparse.Namespace, base: Spec | None = None) -> Spec:
    """As `given_spec`, with metrics read once, so that nothing stored needs their server."""
    spec = given_spec(args, base)
    if not spec.workload:
        return spec
    from harness.workload.metrics.traffic import traffic_of

    if (traffic := traffic_of(spec)) is None:
        return spec
    for note in traffic.notes:
        print(f"note: {note}", file=sys.stderr)
    return msgspec.structs.replace(spec, workload=traffic.workload)


def given_spec(args: argparse.Namespace, base: Spec | None = None) -> Spec:
    """The spec file's keys (or `base`'s, or the defaults), overridden by the flags given."""
    if args.spec is not None:
        from harness.spec_file import read_spec

        base = read_spec(args.spec)
    spec = base or Spec()
    for name, value in vars(args).items():
        if name.startswith(_PREFIX) and value is not None:
            key = name.removeprefix(_PREFIX)
            given = {key: _with_engine_keys(spec.engine, value) if key == "engine" else value}
            if key == "device":
                given = _device_keys(value, spec)
            try:
                spec = msgspec.convert(msgspec.to_builtins(spec) | given, Spec)
            except msgspec.ValidationError as error:
                reason = str(error).partition(" - at ")[0].replace("`", "")
                raise BadInput(f"{_flag(key)} {value}: {reason.lower()}") from error
    if not hasattr(args, _PREFIX + "device"):  # the command chooses its own
        return spec
    if spec.gpus and getattr(args, _PREFIX + "devices", None) not in (
        None,
        sum(spec.gpus.values()),
    ):
        raise BadInput(
            "--devices is for one kind of GPU: give each its count, as in --device h100:8"
        )
    return with_gpus(spec)


def _device(text: str) -> tuple[str, int | None]:
    kind, has_count, count = text.lower().partition(":")
    if kind not in get_args(Device) or (has_count and not re.fullmatch("[1-9][0-9]{0,6}", count)):
        kinds = ", ".join(get_args(Device))
        raise argparse.ArgumentTypeError(f"{text!r}: choose from {kinds}, or write it like h100:8")
    return kind, int(count) if has_count else None


def _device_keys(given: list[tuple[str, int | None]], spec: Spec) -> dict[str, Any]:
    (kind, count), *others = given = list(dict.fromkeys(given))
    if others and (len(dict(given)) < len(given) or None in dict(given).values()):
        raise BadInput(
            "--device is given twice: to mix kinds give each once with its count, as in --device "
            "h200:16 --device h100:8; to compare them use `splitserve size`"
        )
    devices = None if spec.gpus else spec.devices
    return {"device": kind, "devices": devices, "gpus": dict(given) if count else {}}


def _flag(key: str) -> str:
    return "--" + _SINGULAR.get(key, key).replace("_", "-")


def _options(field: inspect.Field) -> dict[str, Any]:
    assert isinstance(field.type, inspect.Metadata) and field.type.extra_json_schema
    description = field.type.extra_json_schema["description"]
    kind = field.type.type
    if isinstance(kind, inspect.UnionType):
        textual = [each for each in kind.types if isinstance(each, inspect.StrType)]
        kind = (textual or kind.types)[0]
    if isinstance(kind, inspect.BoolType):
        return {"action": argparse.BooleanOptionalAction, "help": description}
    if isinstance(kind, inspect.VarTupleType | inspect.DictType):
        return {"action": "append", "metavar": "TEXT", "help": f"{description} (repeatable)"}
    if field.default is not None:
        description += f" (default: {field.default})"
    if isinstance(kind, inspect.LiteralType):
        return {"choices": kind.values, "type": str.lower, "help": description}
    numbers: dict[type, type] = {inspect.IntType: int, inspect.FloatType: float}
    convert = numbers.get(type(kind), str)
    return {"type": convert, "metavar": "TEXT" if convert is str else "N", "help": description}


def _with_engine_keys(engine: dict[str, Any], assignments: list[str]) -> dict[str, Any]:
    merged: dict[str, Any] = msgspec.to_builtins(engine)
    for assignment in assignments:
        path, equals, text = assignment.partition("=")
        if not equals or not path:
            raise BadInput(f"--engine {assignment}: write it as key=value")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = text
        *parents, leaf = path.split(".")
        table = merged
        for parent in parents:
            table = table.setdefault(parent, {})
            if not isinstance(table, dict):
                raise BadInput(f"--engine {assignment}: {parent} is a value, not a table")
        table[leaf] = value
    return merged
