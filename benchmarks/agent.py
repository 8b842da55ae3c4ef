"""An agent's conversation over HTTP, beside llama.cpp's server.

The agent writes its tools and calls into its messages, so that both servers read the same prompts with any template.
"""

import contextlib
import json
import random
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import harness
from orbitquant.runtime.engine.prefix_index import common_length
from orbitquant.runtime.support.options import DEFAULT_MODEL

CONTEXT = 8192
REPLY_TOKENS = 32
WORDS = ("read", "the", "file", "before", "you", "change", "it", "and", "run", "all", "tests", "after", "each", "step")
TOOL_NAMES = ("read_file", "write_file", "search", "run_command")
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}

Message = dict[str, str]


class Answer(NamedTuple):
    text: str
    cached_tokens: int
    first_token_s: float


class Turn(NamedTuple):
    figures: harness.Figures
    reply: str
    ids: list[int]  # Of its prompt and its reply.


class Client:
    """Talks to our server on a port of this machine."""

    def __init__(self, port: int) -> None:
        self._port = port

    def chat_ids(self, messages: Sequence[Message]) -> list[int]:
        return list(self._fetch("/tokenize", {"messages": messages, **NO_THINKING})["tokens"])

    def text_ids(self, text: str) -> list[int]:
        return list(self._fetch("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"])

    def chat(self, messages: Sequence[Message]) -> Answer:
        """Streams a greedy reply. One without any text has its first token when it ends."""
        body = {"messages": messages, "max_tokens": REPLY_TOKENS, "temperature": 0, **NO_THINKING}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        text = ""
        times = []
        usage = {}
        began = time.perf_counter()
        with self._post("/v1/chat/completions", body) as response:
            for line in response:
                if not line.startswith(b"data: {"):
                    continue
                chunk = json.loads(line.removeprefix(b"data: "))
                usage = chunk.get("usage") or usage
                for choice in chunk["choices"]:
                    piece = choice["delta"].get("content") or ""
                    text += piece
                    if piece or choice["finish_reason"]:
                        times.append(time.perf_counter() - began)
        return Answer(text, usage["prompt_tokens_details"]["cached_tokens"], times[0])

    def is_ready(self) -> bool:
        with contextlib.suppress(ConnectionError), contextlib.closing(self._connect()) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        return False

    def _fetch(self, route: str, body: Mapping[str, Any]) -> Any:
        with self._post(route, body) as response:
            return json.load(response)

    @contextlib.contextmanager
    def _post(self, route: str, body: Mapping[str, Any]) -> Iterator[HTTPResponse]:
        with contextlib.closing(self._connect()) as connection:
            connection.request("POST", route, json.dumps(body), {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != 200:
                raise SystemExit(f"{route} answered {response.status}: {response.read().decode()}")
            yield response

    def _connect(self) -> HTTPConnection:
        return HTTPConnection("127.0.0.1", self._port)


class LlamaClient(Client):
    """Talks to llama.cpp's server, which has other routes for tokenizing."""

    def chat_ids(self, messages: Sequence[Message]) -> list[int]:
        prompt = self._fetch("/apply-template", {"messages": messages, **NO_THINKING})["prompt"]
        return list(self._fetch("/tokenize", {"content": prompt, "add_special": True})["tokens"])

    def text_ids(self, text: str) -> list[int]:
        return list(self._fetch("/tokenize", {"content": text})["tokens"])


@contextlib.contextmanager
def started(command: Sequence[object], kind: type[Client] = Client) -> Iterator[Client]:
    """Runs a server on a free port, and gives a client once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            client = kind(port)
            while not client.is_ready():
                if server.poll() is not None:
                    raise SystemExit(f"The server did not start. To see why, run: {' '.join(words)}")
                time.sleep(0.1)
            yield client
        finally:
            server.terminate()


def prose(words: int, seed: str) -> str:
    """So many common words, of about a token each."""
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def system_prompt(words: int, run: int) -> Message:
    """Instructions, and then tools of as many words. Those of two runs share no prefix."""
    tool_words = words // 2 // len(TOOL_NAMES)
    tools = [{"name": name, "description": prose(tool_words, name), "parameters": ["path"]} for name in TOOL_NAMES]
    instructions = prose(words // 2, "instructions")
    return {"role": "system", "content": f"{run}. {instructions}\n\nYour tools: {json.dumps(tools)}"}


def measure_turn(client: Client, messages: Sequence[Message], earlier_ids: Sequence[int]) -> Turn:
    """Sends a chat, and counts the tokens that it shares with the previous prompt and reply, and those reused.

    A reply counts as its text encodes, so a model that drew other tokens for it gets too high a count of shared ones.
    """
    answer = client.chat(messages)
    ids = client.chat_ids(messages)
    figures = {
        "prompt": len(ids),
        "shared": common_length(ids, earlier_ids),
        "reused": answer.cached_tokens,
        "first token, s": answer.first_token_s,
    }
    return Turn(figures, answer.text, ids + client.text_ids(answer.text))


def converse(client: Client, system: Message, turns: int, result_words: int) -> dict[str, harness.Figures]:
    """The figures of each turn of an agent that reads files, and of its next conversation's first turn."""
    task = "Find out why the tests fail."
    messages = [system, {"role": "user", "content": task}]
    earlier_ids: list[int] = []
    steps = {}
    for number in range(1, turns + 1):
        turn = measure_turn(client, messages, earlier_ids)
        steps[f"turn {number}"] = turn.figures
        earlier_ids = turn.ids
        if number == 1:  # Agents ask for a title on the side.
            client.chat([{"role": "user", "content": f"Write a title for this task: {task}"}])
        call = json.dumps({"name": "read_file", "arguments": {"path": f"module_{number}.py"}})
        messages.append({"role": "assistant", "content": f"{turn.reply}\n{call}"})
        messages.append({"role": "user", "content": f"Result of read_file: {prose(result_words, call)}"})
    other_task = {"role": "user", "content": "Add a flag that prints the version."}
    steps["new conversation"] = measure_turn(client, [system, other_task], earlier_ids).figures
    return steps


def conversations(
    clients: Mapping[str, Client], runs: int, system_words: int, turns: int, result_words: int
) -> list[harness.Row]:
    """Each server's median figures for each step. The servers take turns, after a short request that warms them up."""
    measured: dict[tuple[str, str], list[harness.Figures]] = {}
    for client in clients.values():
        client.chat([{"role": "user", "content": "Hello."}])
    for run in range(runs):
        for name, client in clients.items():
            for step, figures in converse(client, system_prompt(system_words, run), turns, result_words).items():
                measured.setdefault((name, step), []).append(figures)
    return [{"server": name, "step": step, **medians(figures)} for (name, step), figures in measured.items()]


def medians(runs: Sequence[harness.Figures]) -> dict[str, float]:
    return {key: statistics.median_low(run[key] for run in runs) for key in runs[0]}


def main(argv: list[str] | None = None) -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("--model", default=DEFAULT_MODEL, help="a folder or a hub id")
    flags.add_argument("--system", type=int, default=4000, help="words of the system prompt with its tools")
    flags.add_argument("--turns", type=int, default=6, help="turns of the conversation")
    flags.add_argument("--result", type=int, default=200, help="words of each tool's result")
    flags.add_argument("--llama-server", type=Path, help="llama.cpp's program of that name")
    flags.add_argument("--gguf", type=Path, help="the same model, for llama.cpp")
    arguments = flags.parse_args(argv)
    if bool(arguments.llama_server) != bool(arguments.gguf):
        flags.error("give both --llama-server and --gguf, or neither")
    report = harness.Report(arguments, harness.native_backend(arguments))

    ours = [sys.executable, "-m", "orbitquant", "serve", "--model", arguments.model, "--device", arguments.device]
    ours += ["--threads", arguments.threads, "--max-length", CONTEXT]
    with contextlib.ExitStack() as servers:
        clients = {"orbitquant": servers.enter_context(started(ours))}
        if arguments.llama_server:
            theirs = [arguments.llama_server, "-m", arguments.gguf, "-t", arguments.threads, "-c", CONTEXT]
            clients["llama.cpp"] = servers.enter_context(started(theirs, LlamaClient))
        rows = conversations(clients, arguments.runs, arguments.system, arguments.turns, arguments.result)
    report.table("An agent's turns", rows)
    report.finish()


if __name__ == "__main__":
    main()
