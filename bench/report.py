"""Turn a run of the matmul benchmark into tables and a plot."""

import csv
import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from bench import cases
from bench.cases import BANDS, CASES, Cell, ideal_bytes
from bench.timing import floor_us

Times = dict[Cell, dict[str, float]]
OURS = ("cute", "triton", "cute_no_wgmma", "cute_fast", "cute_invariant")
_YARDSTICKS = ("plain", "cublas", "read-only", "humming_invariant")
_TIE = 0.02


def share_peers(times: Times) -> None:
    """Cases that do one job, such as int4 and int4_fp8 with FP8 activations, face the same peers."""
    for (cell, measured), (other, theirs) in itertools.product(times.items(), repeat=2):
        job = CASES[cell.case].recorded_as
        if job and job == CASES[other.case].recorded_as and (cell.n, cell.k, cell.m) == (other.n, other.k, other.m):
            measured |= {name: us for name, us in theirs.items() if name not in (*measured, *OURS, *_YARDSTICKS)}


def add_plain(times: Times) -> None:
    """CuTe's own time without a case's zero points, fp16 or sparsity."""
    for cell, measured in times.items():
        other = times.get(Cell(CASES[cell.case].beside or "", cell.n, cell.k, cell.m), {})
        measured |= {"plain": other["cute"]} if "cute" in other else {}


def add_recorded(times: Times, path: Path) -> None:
    """Peers that were recorded and not run, rescaled by cuBLAS's time in that cell here and there, and starred."""
    recorded: dict[tuple[object, ...], dict[str, float]] = defaultdict(dict)
    with path.open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            recorded[row["format"], int(row["N"]), int(row["K"]), int(row["M"])][row["peer"]] = float(row["us"])
    for cell, measured in times.items():
        then = recorded["bf16", cell.n, cell.k, cell.m].get("cublas")
        if then and (now := measured.get("cublas")):
            peers = recorded[CASES[cell.case].recorded_as, cell.n, cell.k, cell.m]
            measured |= {f"{name}*": us * now / then for name, us in peers.items() if name not in measured}


def best_peer(measured: dict[str, float]) -> tuple[str, float] | None:
    peers = [(name, us) for name, us in measured.items() if name not in OURS + _YARDSTICKS]
    return min(peers, key=lambda peer: peer[1], default=None)


def speedups(times: Times, case: str, ours: str, against: str | None = None) -> dict[Cell, float]:
    """The time of `against`, or else of the best peer, over ours."""
    ratios = {}
    for cell, measured in times.items():
        theirs = measured.get(against) if against else (best_peer(measured) or (None, None))[1]
        if cell.case == case and ours in measured and theirs:
            ratios[cell] = theirs / measured[ours]
    return ratios


def band(m: int) -> str:
    return next((name for name, tokens in BANDS.items() if m <= tokens[-1]), "prefill")


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def figure_text(figure: object) -> str:
    if isinstance(figure, list):
        return f"{figure[0]:,.0f} to {figure[-1]:,.0f}"
    if isinstance(figure, float):
        return f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"
    return str(figure)


def plain_table(rows: list[dict[str, Any]]) -> str:
    """A line for each row that did not fail, and a column for each field."""
    rows = [row for row in rows if "failed" not in row]
    fields = list(dict.fromkeys(field for row in rows for field in row))
    return markdown(fields, ([figure_text(row.get(field, "")) for field in fields] for row in rows))


def ratio_text(ratio: float | None) -> str:
    if ratio is None:
        return ""
    return f"{ratio:.2f} (tie)" if abs(ratio - 1) <= _TIE else f"{ratio:.2f}" if ratio > 1 else f"**{ratio:.2f}**"


def mean_text(ratios: Iterable[float]) -> str:
    return f"{statistics.geometric_mean(found):.2f}" if (found := list(ratios)) else ""


def summary(times: Times, apart: Times) -> str:
    """`apart` has the times with one of torch's kernels between calls."""
    rows = []
    for case in dict.fromkeys(cell.case for cell in times):
        for ours, against in (
            ("cute", None),
            ("cute", "plain"),
            ("cute", "humming_pdl"),
            ("cute", "machete"),
            ("cute", "marlin"),
            ("cute", "cublas"),
            ("cute_fast", None),
            ("cute_invariant", "humming_invariant"),
            ("cute_invariant", "cute"),
            ("triton", None),
            ("triton", "gemlite"),
            ("triton", "cublas"),
            ("cute_no_wgmma", "marlin"),
            ("cute_no_wgmma", "marlin*"),
        ):
            if ratios := speedups(times, case, ours, against):
                bands = [[ratio for cell, ratio in ratios.items() if band(cell.m) == name] for name in BANDS]
                means = [*map(mean_text, (*bands, ratios.values())), f"{min(ratios.values()):.2f}"]
                means.append(mean_text(speedups(apart, case, ours, against).values()))
                rows.append([f"`{case}`", ours, against or "best peer", *means])
    return markdown(("Case", "Backend", "Against", *BANDS, "all", "worst cell", "decode, apart"), rows)


def cells(times: Times, case: str) -> str:
    timed = {name for cell, measured in times.items() if cell.case == case for name in measured}
    rows, columns = [], [name for name in OURS + _YARDSTICKS if name in timed]
    for cell, measured in times.items():
        if cell.case == case and cell.m > 0:
            ours, peer = next((measured[name] for name in OURS if name in measured), None), best_peer(measured)
            floor = floor_us(ideal_bytes(cell), cases.flops(cell), CASES[case].act is not None)
            read = times.get(Cell(case, cell.n, cell.k, 0), {})
            shown = [f"{us:.1f}" if (us := (measured | read).get(name)) else "" for name in columns]
            ratio = ratio_text(peer[1] / ours if ours and peer else None)
            against = [f"{peer[1]:.1f} {peer[0]}" if peer else "", ratio, f"{ours / floor:.2f}" if ours else ""]
            rows.append([f"{cell.n}x{cell.k}", str(cell.m), *shown, *against])
    return markdown(("NxK", "M", *columns, "best peer", "peer / qmm", "qmm / floor"), rows)


def plot(times: Times, card: str, path: Path) -> None:
    from matplotlib.figure import Figure

    shown = [(case, speedups(times, case, "cute") or speedups(times, case, "triton")) for case in CASES]
    shown = [(case, ratios) for case, ratios in shown if ratios]
    if not shown:
        return
    columns = min(3, len(shown))
    figure = Figure(figsize=(3.8 * columns + 3.4, 2.8 * -(-len(shown) // columns) + 0.8), layout="constrained")
    for index, (case, ratios) in enumerate(shown):
        axes = figure.add_subplot(-(-len(shown) // columns), columns, index + 1, title=case.replace("*", " x "))
        for n, k in dict.fromkeys((cell.n, cell.k) for cell in ratios):
            points = sorted((cell.m, ratio) for cell, ratio in ratios.items() if (cell.n, cell.k) == (n, k))
            axes.plot(*zip(*points, strict=True), marker="o", markersize=4, label=f"{n}x{k}" if index == 0 else None)
        tokens = sorted({cell.m for cell in ratios})
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(xscale="log", xlabel="tokens (M)", ylabel="best peer's time / qmm's")
        axes.set_xticks(tokens, map(str, tokens), fontsize=8)
        axes.minorticks_off()
    figure.legend(title="NxK", loc="outside right center")
    figure.suptitle(f"{card}: above 1, qmm is faster")
    figure.savefig(path, dpi=90)


def medians(rows: Iterable[dict[str, Any]], column: str = "us") -> tuple[Times, list[str]]:
    """Each time's median over the passes, and the failures. One failed pass leaves that time out."""
    passes: dict[tuple[Cell, str], list[dict[str, Any]]] = defaultdict(list)
    for row in rows:
        passes[Cell(row["case"], row["n"], row["k"], row["m"]), row["contender"]].append(row)
    times: Times = defaultdict(dict)
    failures = []
    for (cell, name), taken in passes.items():
        if failed := [row["failed"] for row in taken if "failed" in row]:
            failures.append(f"- {name}, `{cell.case}` {cell.n}x{cell.k}: {failed[0].splitlines()[0]}")
        elif column in taken[0]:
            times[cell][name] = statistics.median(row[column] for row in taken)
    return times, failures


def times_of(rows: list[dict[str, Any]], recorded: Path | None, column: str = "us") -> Times:
    times = medians(rows, column)[0]
    share_peers(times)
    add_plain(times)
    if recorded is not None:
        add_recorded(times, recorded)
    return times


def tables(rows: list[dict[str, Any]], recorded: Path | None) -> str:
    times, failures = times_of(rows, recorded), medians(rows)[1]
    legend = "Times are in microseconds. Bold marks a loss, and a star a recorded peer, rescaled by cuBLAS."
    legend += " `apart` has a kernel of torch's before each call, and no recorded peers."
    if any("plain" in measured for measured in times.values()):
        legend += " `plain` is CuTe without zero points, fp16 or sparsity."
    sections = [legend, summary(times, times_of(rows, None, "us_apart"))]
    sections += [f"## `{case}`\n\n{cells(times, case)}" for case in dict.fromkeys(cell.case for cell in times)]
    sections += ["## Left out\n\n" + "\n".join(failures)] if failures else []
    return "\n\n".join(sections)
