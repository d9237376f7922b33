"""What a device's name says about it. A name that looks like an accelerator must never stand for the CPU."""

import re
from typing import Any

MOST_COUNT = 16
"""Above it, as in h100x80, the number is no count."""
START = r"(?:(?<![a-z\d])|(?<=\dx))"
"""Of a word, or after a count such as 2x."""
NVIDIA = re.compile(
    r"gpu|cuda|nvidia|geforce|quadro|tesla|[rgdh]tx|[dh]gx|jetson|g[bh]-?\d{2,3}|[ahvp]-?100|[bh]-?200|[ah]800|l40|[345]090"
    rf"|{START}(?:[abhlpv]\d0+|[ltp]4(?!\d)|a(?:2|16|[45]500)(?!\d)|k[248]0(?!\d)|m[46]0(?!\d)|[2-5]0[5-9]0)"
)
OTHER_ACCELERATOR = re.compile(
    r"radeon|instinct|rocm|gaudi|habana|trainium|inferentia|ascend|cerebras|graphcore|directml|opencl|vulkan"
    r"|blackwell|hopper|lovelace|mi-?\d{3}|\d{4}-?xt"
    rf"|{START}(?:mps|metal|mlx|hip|[xhtnim]pu(?:v\d[a-z]?)?|mlu|dcu|musa|arc|pvc|vega|navi|mig|titan(?:xp?|v)?|orin"
    r"|xavier|ampere|volta|turing|ada)(?![a-wyz])"
    rf"|{START}(?:mi\d\d|rx-?\d{{3}}|w[67]\d00|a[357][15789]0|b5[78]0|max-?1[15]\d0|flex-?1\d0|trn\d|inf\d|910b|mx\d[35]0"
    r"|t(?:400|600|1000)|[gp][3-6][a-z]*[.-]\d*xlarge|g4dn|p3dn|p5e)"
)
OLD_GEFORCE = re.compile(rf"{START}1[06][5-8]0")
CPU_BRAND = re.compile(rf"xeon|epyc|ryzen|{START}(?:e[357]|i[3579])\b")
CORE_COUNT = re.compile(r"(?<![a-z\d])\d{1,3}-?v?cpus?|v?cpus?-?\d+")


def kind_by_name(name: str) -> str:
    text = name.lower()
    if "cpu" in CORE_COUNT.sub("", text):  # As in a100-node-cpu, but not in a100-8cpu.
        return "cpu"
    if NVIDIA.search(text):
        return "cuda"
    if OTHER_ACCELERATOR.search(text) or (OLD_GEFORCE.search(text) and not CPU_BRAND.search(text)):
        raise ValueError(
            f"'{name}' looks like an accelerator, but has no kind. Add kind: cuda for an NVIDIA GPU, or kind: cpu to "
            "time the CPU under that name. Other accelerators are not supported."
        )
    return "cpu"


def keys_by_name(name: str, kind: str, given: dict[str, Any]) -> dict[str, Any]:
    """The card, count and threads that it spells out, as in cuda-1, a100x4, 2xa100 or cpu-1thread."""
    text, found = name.lower(), dict[str, Any]()
    if threads := re.search(r"(?<![a-z\d])([1-9]\d*)[-_]?threads?$", text):
        found["threads"] = int(threads[1])
    count = re.search(r"^(\d+)x|(?<![rgdh]t)x(\d+)(?:-d?dp)?(?:-\d+thread)?$", text)
    if count and (kind == "cuda" or text.startswith("cpu-x")) and 0 < int(count[1] or count[2]) <= MOST_COUNT:
        found["count"] = int(count[1] or count[2])
    card = re.fullmatch(r"(cuda|gpu)[-_]?(\d{1,2})(?:-x\d+.*)?", text)
    # Beside a count or a request, the number in gpu-2 is only a label.
    if (
        card
        and kind == "cuda"
        and int(card[2]) < MOST_COUNT
        and (card[1] == "cuda" or not {"count", "cluster"} & given.keys())
    ):
        found["index"] = int(card[2])
    return found
