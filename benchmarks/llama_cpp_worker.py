"""Times llama.cpp for contenders.py, in any Python that has llama-cpp-python: a job line, then a line per turn."""

import json
import sys
import time

import llama_cpp  # type: ignore[import-not-found, unused-ignore]


def rate(model: llama_cpp.Llama, batches: list[list[int]]) -> float:
    began = time.perf_counter()
    for batch in batches:
        model.eval(batch)
    return sum(map(len, batches)) / (time.perf_counter() - began)


def main() -> None:
    job, system = json.loads(input()), llama_cpp.llama_print_system_info().decode()
    if not any(f"{feature} = 1" in system for feature in ("AVX2", "NEON")):
        sys.exit(f"this llama.cpp was built without vector instructions; build it from source here: {system}")
    prompt, threads = job["prompt"], job["threads"]
    options = dict(n_threads=threads, n_threads_batch=threads, n_gpu_layers=-1, flash_attn=True, verbose=False)
    model = llama_cpp.Llama(job["gguf"], n_ctx=len(prompt) + job["new"], **options)
    if job["rewind"]:
        sys.stdin.readline()  # Prefill waits for its turn too.
        model.eval(prompt)
        print(json.dumps({"decode/s": rate(model, [prompt[:1]])}), flush=True)
    for _ in sys.stdin:
        model.n_tokens = len(prompt) if job["rewind"] else 0
        figures = {} if job["rewind"] else {"prefill/s": rate(model, [prompt])}
        figures["decode/s"] = rate(model, [[token] for token in prompt[: job["new"]]])
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
