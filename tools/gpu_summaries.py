"""What the GPU check prints of each measurement. The aims are those of docs/performance.md, for an H100.

A function that is named for a stage turns that benchmark's tables into a few lines.
"""

import json

from tools.stages import Json


def _verdict(aim: str, met: bool) -> str:
    return f"the aim of {aim} is {'met' if met else 'MISSED'}"


def main_job(output: str) -> Json:
    """The stage's results, from what `generate --json` printed. Any fallback is a problem."""
    result = json.loads([line for line in output.splitlines() if line.startswith("{")][-1])
    if result["backend"] != "cuda" or result["fallbacks"]:
        return {"problem": f"it ran on {result['backend']}: {'; '.join(result['fallbacks'])}"}
    tokens = len(result["token_ids"])
    launches = result["launches_in_graph"]
    return {"summary": [f"{tokens} tokens, from a graph of {launches} launches"], "timing": result["timing"]}


def _decode_rates(tables: Json) -> tuple[float, float]:
    """Tokens a second: ours, and those of torch's BF16 ops in a graph."""
    rows = {row["contender"]: row for row in tables["Short context"]}
    return rows["orbitquant"]["decode/s"], rows["torch BF16, CUDA graph"]["decode/s"]


def llama(tables: Json) -> list[str]:
    ours_us, bf16_us = (1e6 / rate for rate in _decode_rates(tables))
    return [f"{ours_us:.0f} us a token, against {bf16_us:.0f} for the BF16 graph; {_verdict('600', ours_us <= 600)}"]


def yue2(tables: Json) -> list[str]:
    ours, bf16 = _decode_rates(tables)
    return [f"{ours:.0f} tokens a second, against {bf16:.0f} for the BF16 graph; {_verdict('1200', ours >= 1200)}"]


def gemv(tables: Json) -> list[str]:
    shares = {row["kernel"]: row["share of bandwidth"] for row in tables["gemv"] if row["rows"] == 1}
    ours = shares["codebook GEMV"]
    bf16 = shares["torch BF16"]
    return [f"{ours:.0%} of the bandwidth, against {bf16:.0%} in BF16; {_verdict('70%', ours >= 0.7)}"]


def attention(tables: Json) -> list[str]:
    lines = []
    for row in tables["Step"]:
        if row["kernel"].startswith("INT8"):
            reads = 1 / row["share of bandwidth"]
            verdict = _verdict("1.5", reads <= 1.5)
            lines.append(f"{row['kernel']}, {row['rows']} row(s): {reads:.2f} times one read of the cache; {verdict}")
    return lines


def long_context(tables: Json) -> list[str]:
    lines = []
    for row in tables["Long context"]:
        line = f"{row['model']}: decodes {row['decode/s']:.0f} tokens a second and prefills {row['prefill/s']:.0f}"
        with_torch = row["prefill/s with PyTorch's attention"]
        if with_torch is not None:
            lead = row["prefill/s"] / with_torch
            line += f", {lead:.2f} times as many as with PyTorch's attention; {_verdict('1', lead >= 1)}"
        lines.append(line)
    return lines


def long_steps(tables: Json) -> list[str]:
    short, long = tables["Long steps"]
    growth = long["against the shortest"]
    comparison = f"a step at {long['positions']} positions takes {growth:.2f} times one at {short['positions']}"
    return [f"{long['model']}: {comparison}; {_verdict('1.3', growth <= 1.3)}"]


def wrong_results(tables: Json) -> Json:
    """Reports a problem if reusing the cache changed a conversation. A missed aim, in contrast, is no failure."""
    changed = [row["model"] for row in tables.get("Long context", ()) if row.get("reuse is exact") is False]
    return {"problem": f"reusing the cache changes the bits of {', '.join(changed)}"} if changed else {}


def breakdown(tables: Json) -> list[str]:
    lines = []
    for title, rows in tables.items():
        lines.append(title)
        for row in rows:
            doubled = row["blocks on a taken multiprocessor"]
            note = "" if doubled is None else f", {doubled:.0%} of its blocks on a taken multiprocessor"
            lines.append(f"  {row['us a step']:7.1f} us in {row['launches']:2} of {row['kernel']}{note}")
    return lines


def tuning(tables: Json) -> list[str]:
    [best] = tables["Best"]
    return [f"the best is {best['variant']!r}, at {best['relative time']:.3f} of the default's time", best["tuning"]]


def song(tables: Json) -> list[str]:
    rows = {row["profile"]: row for row in tables["Song"]}
    seconds = rows["fast"]["whole song, s"]
    peak_gb = rows["memory"]["peak reserved on the GPU, GB"]
    return [
        f"{seconds:.1f} s for {rows['fast']['audio, s']:.0f} s of audio; {_verdict('8 s', seconds <= 8)}",
        f"{peak_gb:.1f} GB under --memory; {_verdict('under 4 GB', peak_gb < 4)}",
    ]
