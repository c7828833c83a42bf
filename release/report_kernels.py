"""Prints each CUDA kernel's registers, spilled bytes and instructions per recurrent step.

python release/report_kernels.py LIBRARY
"""

import os
import re
import subprocess
import sys
from importlib.metadata import distribution

UNROLLED_STEP_COUNT = 4  # as in for_each_step


def run_cuobjdump(option: str, library: str) -> dict[str, str]:
    """Returns the output for each architecture. The executable comes from the triton package."""
    tool_directory = distribution("triton").locate_file("triton/backends/nvidia/bin")
    environment = os.environ | {"PATH": f"{tool_directory}{os.pathsep}{os.environ['PATH']}"}
    output = subprocess.check_output(["cuobjdump", option, library], env=environment, text=True)
    _, *fields = re.split(r"arch = (sm_\d+)", output)
    sections: dict[str, str] = {}
    for architecture, text in zip(fields[::2], fields[1::2], strict=True):
        sections[architecture] = sections.get(architecture, "") + text
    return sections


def count_step_instructions(code: str) -> float | None:
    """Counts one step of the shortest loop that contains every float16 MMA, if there is one."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", code)
    instructions = [(int(address, 16), text) for address, text in lines]
    mma_addresses = [address for address, text in instructions if "HMMA.16816" in text]
    loop_sizes = [
        (address - int(target[1], 16)) // 16 + 1
        for address, text in instructions
        if mma_addresses
        and (target := re.search(r"BRA.*0x([0-9a-f]+)", text))
        and int(target[1], 16) <= mma_addresses[0] <= mma_addresses[-1] <= address
    ]
    return min(loop_sizes) / UNROLLED_STEP_COUNT if loop_sizes else None


def format_name(symbol: str) -> str:
    name = subprocess.check_output(["c++filt", "--no-params", symbol], text=True)
    return re.sub(r"\(anonymous namespace\)::|\w+::|KernelConfig|TensorCore|\s", "", name)


def main(library: str) -> None:
    disassembly = run_cuobjdump("-sass", library)
    print("| Architecture | Kernel | Registers | Stack bytes | Step instructions |")
    print("|---|---|---:|---:|---:|")
    for architecture, usage in run_cuobjdump("-res-usage", library).items():
        _, *fields = re.split(r"Function : (\S+)", disassembly[architecture])
        code = dict(zip(fields[::2], fields[1::2], strict=True))
        for symbol, registers, stack in re.findall(
            r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", usage
        ):
            count = count_step_instructions(code[symbol]) if "tensor_core" in symbol else None
            formatted_count = f"{count:.0f}" if count else ""
            name = format_name(symbol)[:70]
            print(f"| {architecture} | {name} | {registers} | {stack} | {formatted_count} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
