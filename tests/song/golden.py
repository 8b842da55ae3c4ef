"""Finishes the reference's tiny YuE2, whose largest tables are given as a formula."""

import base64
import hashlib
import shutil

import numpy as np
import torch
from safetensors.torch import load_file, save_file


def hashed(count, salt):
    x = np.arange(count, dtype=np.uint32) + np.uint32(salt)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x ^= x >> shift
        x *= np.uint32(factor)
    return x ^ (x >> 16)


def finish_checkpoint(data, target, formula):
    """Gives the model's folder, with the VAE's beside it."""
    for name in ("YuE2-3B", "YuE2-Vae"):
        (target / name).mkdir()
        for path in (data / name).iterdir():
            shutil.copyfile(path, target / name / path.name)
    folder = target / "YuE2-3B"

    def table(name, divisor):
        levels = (hashed(184704 * 128, formula["salts"][name]) >> 24).astype(np.float32) - 128
        return levels.reshape(-1, 128) / divisor

    embedding, head = table("embed", 4096), table("head", 256)
    head[[151848, 151852]] *= 4
    tables = {"model.embed_tokens.weight": embedding, "lm_head.weight": head}
    tensors = {name: torch.from_numpy(values).bfloat16() for name, values in tables.items()}
    save_file(load_file(data / "YuE2-3B/model.safetensors") | tensors, folder / "model.safetensors")
    with (folder / "qwen.tiktoken").open("ab") as file:
        file.writelines(b"%s %d\n" % (base64.b64encode(b"<%d>" % rank), rank) for rank in range(512, 151643))

    made = {"embed": embedding, "head": head, "tiktoken": (folder / "qwen.tiktoken").read_bytes()}
    assert all(hashlib.sha256(content).hexdigest() == formula[f"{name}_sha256"] for name, content in made.items())
    return folder
