"""Checks the AMD code objects of a HIP build, which no GPU here can run.

Each chip's kernels must use the instructions that they were written for, run 64 lanes, and keep out of scratch memory.
Their shared memory is sized at launch, so the emulated tests check that, and this checks that none comes on top.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

CHIPS = ["gfx90a", "gfx942", "gfx950"]
FIELDS = {"wavefront_size": 64, "group_segment_fixed_size": 0, "vgpr_spill_count": 0}
# Scalars that move to vector lanes can leave an unused stack frame, so its size says nothing.
STACK_STORE = r"\b(scratch|buffer)_store"

# The instructions that some kernels must have, by a pattern of their names. Each chip must have such kernels.
MFMA = r"v_mfma_f32_16x16x16_?b?f16"
DIRECT = r"buffer_load_{piece} .* lds"
GATHERED = r"global_load_(lds_{piece} |{piece} .* lds)"
TRANSPOSING = "{transposing}"
KERNELS = {
    r"ssd::portable::": [MFMA, DIRECT, TRANSPOSING],
    r"ssd::general::.*Loop<": [MFMA],
    r"ssd::.*::EachChunk<": [MFMA, DIRECT, TRANSPOSING],
    r"mla::gpu::.*::Decode<.*Reading\)[01]>": [MFMA, GATHERED, TRANSPOSING],
    r"layout::.*::CopyTransposed<": [DIRECT],
}


def spelled(instruction: str, chip: str) -> str:
    """Only gfx950 loads 16 bytes a lane, and transposes as it reads."""
    if chip == "gfx950":
        return instruction.format(piece="dwordx4", transposing="ds_read_b64_tr_b16")
    return instruction.format(piece="dword", transposing="ds_read_u16")


def output(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def faults(code: Path, chip: str, llvm: Path) -> Iterator[tuple[str, list[str]]]:
    """Each kernel of a code object, and what is wrong with it."""
    listing = re.split(r"^\w+ <(\w+)>:$", output(llvm / "llvm-objdump", "-d", code), flags=re.MULTILINE)
    bodies = dict(zip(listing[1::2], listing[2::2], strict=True))
    for entry in output(llvm / "llvm-readelf", "--notes", code).split("- .agpr_count")[1:]:
        fields = dict(re.findall(r"^    \.(\w+): +(\S+)$", entry, re.MULTILINE))
        name, body = output("c++filt", "--no-params", fields["name"]).strip(), bodies[fields["name"]]
        wanted = [spelled(one, chip) for pattern, some in KERNELS.items() if re.search(pattern, name) for one in some]
        found = [f"{key} is {fields[key]}, not {value}" for key, value in FIELDS.items() if int(fields[key]) != value]
        found += ["stores to scratch memory"] if re.search(STACK_STORE, body) else []
        yield name, found + [f"lacks {pattern}" for pattern in wanted if not re.search(pattern, body)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objects", type=Path, help="the folder of the build's HIP objects")
    parser.add_argument("--llvm", type=Path, required=True, help="the folder of llvm-objdump and llvm-readelf")
    options = parser.parse_args()

    failed = False
    with tempfile.TemporaryDirectory() as folder:
        for index, source in enumerate(options.objects.rglob("*.o")):
            output(options.llvm / "llvm-objdump", "--offloading", shutil.copy(source, Path(folder, f"{index}.o")))
        for chip in CHIPS:
            objects = Path(folder).glob(f"*--{chip}")
            kernels = {name: found for code in objects for name, found in faults(code, chip, options.llvm)}
            report = [f"{name}: {fault}" for name, found in kernels.items() for fault in found]
            report += [f"no kernel is {key}" for key in KERNELS if not any(re.search(key, name) for name in kernels)]
            print(f"{chip}: {len(kernels)} kernels, {len(report)} faults", *report, sep="\n  ")
            failed |= bool(report)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
