"""The Arm kernels' inner loops in llvm-mca, as a share of each core's rate of `sdot`. The target is 85%.

    python -m benchmarks.arm_loops

It needs aarch64-linux-gnu-g++, and llvm-mca or LLVM_MCA. These are LLVM's models of the cores, not timings.
"""

import os
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]
# LLVM times the first two as a Cortex-A57. The Neoverse N1, the A76's server version, has its own model.
CORES = ["cortex-a76", "cortex-a78", "neoverse-n1"]
KERNELS = {
    "int8 matmul": r"DenseMatmul<.*::multiply_tile",
    "int8 attention, scores": r"TiledAttention<[^,]*SdotFormat.*::score\(",
    "int8 attention, values": r"TiledAttention<[^,]*SdotFormat.*::add_values<4>",
    "Q8_0 matmul": r"BlockMatmul<.*Q8_0>::multiply_tile<4>",
    "Q4_K matmul": r"BlockMatmul<.*Q_K<4> ?>::multiply_tile<4>",
}


def run(*command, text=None):
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def compile_functions():
    flags = ["-std=c++17", "-O3", "-march=armv8.2-a+dotprod", "-fno-strict-aliasing", "-fno-math-errno"]
    source, headers = (
        ROOT / "native/accelerator/arm/neon_dotprod.cpp",
        ROOT / "vendor/llama.cpp/upstream/ggml/include",
    )
    assembly = run("aarch64-linux-gnu-g++", *flags, f"-I{headers}", "-S", "-o", "-", source)
    bodies = dict(re.findall(r"^(_Z\S+):\n(.*?)\.cfi_endproc", assembly, re.MULTILINE | re.DOTALL))
    return dict(zip(run("c++filt", text="\n".join(bodies)).splitlines(), bodies.values(), strict=True))


def inner_loop(body):
    """Of the loops with no label inside them, the one with the most dot products."""
    loops = re.findall(r"^(\.L\d+):\n((?:\t.*\n)*?\t\S+\t(?:\w+, )*\1\n)", body, re.MULTILINE)
    return max((f"{label}:\n{lines}" for label, lines in loops), key=lambda loop: loop.count("sdot"))


def dots_per_cycle(loop, core):
    command = [os.environ.get("LLVM_MCA", "llvm-mca"), "-mtriple=aarch64", f"-mcpu={core}", "-iterations=200"]
    return 200 * loop.count("sdot") / int(re.search(r"Total Cycles: +(\d+)", run(*command, text=loop))[1])


def main():
    functions = compile_functions()
    only_dots = "".join(f"sdot v{n}.4s, v30.16b, v31.4b[0]\n" for n in range(24))
    print(f"| Loop | {' | '.join(CORES)} |\n|---{'|---' * len(CORES)}|")
    for kernel, pattern in KERNELS.items():
        loop = inner_loop(next(body for name, body in functions.items() if re.search(pattern, name)))
        shares = (dots_per_cycle(loop, core) / dots_per_cycle(only_dots, core) for core in CORES)
        print(f"| {kernel} | {' | '.join(f'{share:.0%}' for share in shares)} |")


if __name__ == "__main__":
    main()
