"""`orbitquant quantize`"""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from orbitquant.errors import InputError
from orbitquant.files import MANIFEST, read_passage
from orbitquant.runtime.cli.flags import Device, ModelName, Threads, declared_flag
from orbitquant.runtime.cli.output import note
from orbitquant.runtime.support.checks import check_choice
from orbitquant.runtime.support.options import DEFAULT_BITS, LoadOptions


def quantize(
    model: ModelName,
    output: Annotated[Path, Option(help="The folder to write.")],
    recipe: Annotated[str, Option(help="w4a8, w4a4 or w8.")] = "w4a8",
    calibration: Annotated[str, Option(help="none, quick or full.")] = "full",
    calibration_file: Annotated[Path | None, Option(help="UTF-8 text to calibrate on, not the model's own.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a quantized model in that folder.")] = False,
    vae: Annotated[
        str | None, Option(help="A song model's VAE, to pack with it: standard, legacy, a folder or an id.")
    ] = None,
    revision: Annotated[str | None, declared_flag(LoadOptions, "revision")] = None,
    adapter: Annotated[str | None, declared_flag(LoadOptions, "adapter")] = None,
    device: Device = "auto",
    threads: Threads = None,
    bits: Annotated[
        float | None, Option(help=f"The layers' mean width, from 3 to 5: {DEFAULT_BITS}, or 4 without calibration.")
    ] = None,
) -> None:
    """Write a self-contained quantized copy of a model."""
    from orbitquant.formats.manifest import STORED_RECIPES, read_manifest
    from orbitquant.runtime.quantize.job import QuantizeJob
    from orbitquant.runtime.quantize.output import check_output, make_room
    from orbitquant.runtime.store.folder import refuse_songs
    from orbitquant.runtime.store.room import Needs, Plan
    from orbitquant.runtime.store.sources import open_folder
    from orbitquant.runtime.support.torch_state import long_torch_job

    check_choice("recipe", recipe, STORED_RECIPES)
    if bits is not None and not 3 <= bits <= 5:
        raise InputError(f"--bits is {bits:g}; it must be from 3 to 5. For 8 bits, use --recipe w8.")
    if bits is not None and recipe == "w8":
        raise InputError("--recipe w8 has 8 bits throughout. Drop it, or --bits.")
    if bits is not None and bits < 4 and recipe == "w4a4":
        raise InputError("--recipe w4a4 has at least 4 bits. Drop it, or raise --bits.")
    options = LoadOptions(revision=revision, adapter=adapter, calibration=calibration, device=device, threads=threads)
    if calibration_file and calibration == "none":
        raise InputError("--calibration none reads no text. Drop it, or --calibration-file.")
    text = read_passage(calibration_file) if calibration_file else None

    target = output.expanduser().resolve()
    check_output(target, overwrite=overwrite)
    plan = Plan(model, recipe, options, bits, output=target, samples_text=text is None)
    source = open_folder(model, revision, adapter, plan)
    if not source.quantized:
        Needs(source.architecture, plan, source.tower_bytes).check()
    job = QuantizeJob(source, recipe, calibration, options, text, bits)
    if source.makes_songs:
        from orbitquant.runtime.song.job import SongQuantizeJob
        from orbitquant.runtime.song.vae_folder import local_vae, open_vae

        if text is not None:
            raise InputError("a song model is calibrated on its own songs. Leave out --calibration-file.")
        packed = open_vae(source, vae) if vae or local_vae(source) else None
        job = SongQuantizeJob(source, recipe, calibration, options, bits=bits, vae=packed)
    elif vae is not None:
        refuse_songs(source.name)

    with long_torch_job(threads):
        job.write(target, partial(make_room, target, overwrite=overwrite))
    source.pin()
    size = sum((target / name).stat().st_size for name in [MANIFEST, *read_manifest(target)["files"]])
    note(f"Wrote {output}: {size / 1e6:.1f} MB.")
