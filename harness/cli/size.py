"""`splitserve size`: the cheapest fleet for a rate, or the autoscaler's for traffic over time."""

import argparse
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from harness.cli import flags
from splitserve.config.spec import Device
from splitserve.errors import BadInput
from splitserve.files import to_json

if TYPE_CHECKING:
    from harness.plan.sizing import Supply
    from harness.results import Offer, Sizing

_MOST_SPARES, _MOST_STEPS_SHOWN = 1000, 24
_KEYS = [
    key for key in (*flags.PLAN_KEYS, *flags.RUN_KEYS) if key not in ("device", "oversubscribe")
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--qps", type=float, metavar="N", help="the peak rate")
    parser.add_argument(
        "--offer",
        action="append",
        required=True,
        metavar="DEVICE:PRICE[:MOST]",
        help="a kind of GPU, the price of one for one hour, and perhaps how many there are: "
        "h100:2.50 or h100:2.50:16 (repeatable)",
    )
    parser.add_argument("--spare", type=int, default=0, metavar="N", help="replicas to add")
    parser.add_argument(
        "--whole-machines", action="store_true", help="buy 8 GPUs at a time, or 4 of a rack"
    )
    flags.add_autoscale_arguments(
        parser,
        "--rates",
        type=Path,
        metavar="FILE",
        help="preview it on traffic over time: a CSV of start_s and requests_per_s, or a trace",
    )
    flags.add_spec_arguments(parser, (*_KEYS, "sessions"))
    parser.add_argument("--out", type=Path, metavar="DIR", help="write results.json, and a report")
    flags.add_json_argument(parser)
    parser.epilog = "--devices is the most in one replica, and --layout names the only candidates."


def run(args: argparse.Namespace) -> int:
    from harness.mlperf.progress import to_stderr
    from harness.plan.progress import reported
    from harness.plan.sizing import Order, size_fleet
    from harness.report import write_report
    from harness.results import read_results, results_folder, store_results

    spec, supplies = flags.spec_from(args), tuple(_supplies(args.offer))
    follows_traffic = args.rates is not None or (args.qps is None and not spec.sessions)
    if not follows_traffic:
        flags.refuse_autoscale_arguments(args, "--rates")
    elif args.qps is not None or args.spare or args.whole_machines:
        raise BadInput("--qps, --spare and --whole-machines are for one rate, and not for --rates")
    elif spec.sessions:
        raise BadInput("--sessions is one load, and --rates is traffic over time: give one")
    order = Order(args.qps, supplies, args.spare, args.whole_machines)
    if not 0 <= args.spare <= _MOST_SPARES:
        raise BadInput(f"--spare {args.spare}: give a number of replicas from 0 to {_MOST_SPARES}")
    if args.whole_machines and any(each.device == "cpu" for each in order.supplies):
        raise BadInput("--whole-machines is for GPUs: leave out the offer of cpu")
    out = results_folder(args.out, "size") if args.out else None
    with reported(to_stderr) as progress:
        progress.subject = "sizing"
        if follows_traffic:
            from harness.autoscale.preview import preview

            rates = args.rates and args.rates.expanduser()
            sizing = preview(spec, rates, supplies, args.min_devices, args.start_s, progress)
        else:
            sizing = size_fleet(spec, order, progress)
    if out:
        store_results(out, sizing)
        if sizing.best:
            write_report(read_results(out.path), out, sizing)
    if args.json:
        print(to_json(sizing), end="")
    elif follows_traffic:
        _print_preview(sizing, spec.model)
    else:
        _print_sizing(sizing, spec.model)
    if args.out and sizing.best:
        print(f"Wrote {args.out}, which `splitserve deploy --from` takes", file=sys.stderr)
    return 0


def _supplies(offers: list[str]) -> "Iterator[Supply]":
    from harness.plan.sizing import Supply

    devices: dict[str, Device] = {name: name for name in get_args(Device)}
    seen = set()
    for offer in offers:
        name, price, most, *more = (part.strip().lower() for part in f"{offer}::".split(":"))
        device = devices.get(name)
        if device is None:
            raise BadInput(f"--offer {offer!r}: the device must be one of {', '.join(devices)}")
        if device in seen:
            raise BadInput(f"--offer {offer!r}: {device} is offered twice; keep the lower price")
        seen.add(device)
        try:
            supply = Supply(device, float(price), int(most) if most else math.inf)
        except ValueError:
            supply = None
        if supply is None or any(more):
            raise BadInput(
                f"--offer {offer!r}: write it with a price, like {device}:2.50, "
                f"or {device}:2.50:16 if there are only 16"
            )
        if not 1e-6 <= supply.price <= 1e9:
            raise BadInput(f"--offer {offer!r}: give a price from 0.000001 to 1e9")
        if most and not 1 <= supply.most <= 1e9:
            raise BadInput(f"--offer {offer!r}: give a number of devices from 1 to 1e9")
        yield supply


def _hit_rate(offer: "Offer") -> str:
    rate = offer.plan and offer.plan.layouts[0].cache_hit_rate
    return f"{rate:.0%}" if rate else ""


def _print_sizing(sizing: "Sizing", model: str) -> None:
    from harness.cli.tables import number, print_page

    offers, bounds = sizing.offers, sizing.bounds
    columns = {
        "device": [str(each.device) for each in offers],
        "price": [f"{each.price:,.2f}" for each in offers],
        "layout": [each.layout or "" for each in offers],
        "replicas": [str(each.replicas or "") for each in offers],
        "GPUs": [str(each.devices or "") for each in offers],
        "sessions": [f"{each.sessions:,}" if each.sessions else "" for each in offers],
        "queries/s": [number(each.qps) for each in offers],
        "cached": [_hit_rate(each) for each in offers],
        "an hour": [
            f"{each.price_per_hour:,.2f}" if each.price_per_hour else "" for each in offers
        ],
        "per Mtok": [number(each.cost_per_million_tokens) for each in offers],
        "not split": [
            f"{each.aggregated.replicas} x {each.aggregated.layout}" if each.aggregated else ""
            for each in offers
        ],
        "saving": ["" if each.saving is None else f"{each.saving:.0%}" for each in offers],
        "why none": [each.error or "" for each in offers],
    }
    load = f"{sizing.sessions:,} sessions" if sizing.sessions else f"{sizing.qps:g} queries/s"
    heading = (
        f"Predicted: {model} at {load}, "
        f"p{bounds.percentile:g} TTFT {bounds.ttft_ms:,g} ms and TPOT {bounds.tpot_ms:,g} ms"
    )
    key = "Queries/s is at the low end of the planner's range, and leaves out the spares."
    print_page(heading, columns, key * bool(sizing.best), [sizing.verdict], sizing.notes)


def _print_preview(sizing: "Sizing", model: str) -> None:
    from harness.cli.tables import print_page
    from harness.report.schedule import clock_time, offer_columns

    bounds, steps = sizing.bounds, sizing.offers[0].schedule
    heading = (
        f"Predicted: {model} at up to {sizing.qps:.3g} queries/s, "
        f"p{bounds.percentile:g} TTFT {bounds.ttft_ms:,g} ms and TPOT {bounds.tpot_ms:,g} ms"
    )
    print_page(heading, offer_columns(sizing), "", [sizing.verdict], sizing.notes)
    print(f"\nThe schedule on {sizing.best}:")
    for step in steps[:_MOST_STEPS_SHOWN]:
        print(f"  {clock_time(step.start_s):>9}  {step.layout}")
    if more := len(steps[_MOST_STEPS_SHOWN:]):
        print(f"  and {more:,} more steps, which --json lists and --out draws")
