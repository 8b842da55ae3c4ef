"""Tokens per second through the server, for one client and for eight, beside `generate`; and its memory afterwards."""

import contextlib
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPConnection

from benchmarks import harness, models
from orbitquant.kernels.limits import MAX_DECODE_ROWS
from orbitquant.runtime.support.options import DEFAULT_MODEL, LoadOptions

PROMPT = "The three things that every traveller should know about the sea are"


def streamed_tokens(port: int, new_tokens: int, seed: int) -> int:
    """Streams a completion to its end, and returns its number of tokens."""
    fields = dict(prompt=PROMPT, max_tokens=new_tokens, seed=seed, ignore_eos=True, stream=True)
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/v1/completions", json.dumps(fields | {"stream_options": {"include_usage": True}}))
    *_, usage, _done = (line.removeprefix(b"data: ") for line in connection.getresponse() if line.strip())
    connection.close()
    return int(json.loads(usage)["usage"]["completion_tokens"])


def visit(port: int, number: int) -> None:
    """Sends by turns a proper request, one that is abandoned as it streams, and a malformed one."""
    if number % 3 == 0:
        streamed_tokens(port, 4, number)
        return
    body = json.dumps(dict(prompt=PROMPT, max_tokens=500, ignore_eos=True, stream=True))
    if number % 3 == 2:
        body = body[: number % len(body)]
    with contextlib.closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/completions", body)
        with connection.getresponse() as response:
            response.readline()


def memory_after_visits(port: int, process: int, count: int) -> harness.Row:
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(partial(visit, port), range(count)))
    return {"further requests": count, "server's memory, MB": harness.resident_bytes(process=process) / 1e6}


def _announced_port(log: Iterable[str]) -> int | None:
    """Reads a server's log until it names its address. None if it ends before that."""
    for line in log:
        address = re.search(r":(\d+)/v1", line)
        if address:
            return int(address[1])
    return None


def main(argv: list[str] | None = None) -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("--model", default=DEFAULT_MODEL, help="a folder or a hub id")
    flags.add_argument("--new", type=int, default=128, help="tokens of each reply")
    flags.add_argument("--visits", type=int, default=500, help="mixed requests, after which memory is read")
    arguments = flags.parse_args(argv)
    backend = harness.native_backend(arguments)
    report = harness.Report(arguments, backend)
    new = arguments.new
    model = models.load(arguments.model, LoadOptions(kv="int8", backend=backend))

    def generate() -> harness.Figures:
        began = time.perf_counter()
        tokens = len(model.generate(PROMPT, max_new_tokens=new, seed=0, ignore_eos=True).token_ids)
        return {"tokens/s": tokens / (time.perf_counter() - began)}

    def clients(port: int, count: int) -> harness.Figures:
        began = time.perf_counter()
        with ThreadPoolExecutor(count) as pool:
            tokens = sum(pool.map(partial(streamed_tokens, port, new), range(count)))
        return {"tokens/s": tokens / (time.perf_counter() - began)}

    where = f"--model={arguments.model}", f"--device={arguments.device}", f"--threads={arguments.threads}"
    command = [sys.executable, "-m", "orbitquant", "serve", "--kv=int8", "--no-speculation", "--port=0", *where]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = _announced_port(server.stderr or ())
            if port is None:
                raise SystemExit(f"The server did not start. To see why, run: {' '.join(command)}")
            field = {f"server, {count} at once": partial(clients, port, count) for count in (1, MAX_DECODE_ROWS)}
            results = harness.interleaved({"generate": generate, **field}, arguments.runs)
            visits = (arguments.visits // 10, arguments.visits)
            memory = [memory_after_visits(port, server.pid, count) for count in visits]
        finally:
            server.terminate()
    rows = []
    rate_above = results["generate"]["tokens/s"]
    for way, figures in results.items():
        rate = figures["tokens/s"]
        rows.append({"way": way, "tokens/s": rate, "times the row above": rate / rate_above})
        rate_above = rate
    report.table("Whole requests", rows)
    report.table("Mixed traffic", memory)
    report.finish()


if __name__ == "__main__":
    main()
