"""The peak speed of GPUs, by their makers' data sheets."""

import re

# TFLOP/s of dense bf16 or fp16 matrices, summed in fp32. The sheets often print twice as much, for
# sparse ones. A pattern must match all of torch's name for the card, without the maker.
_PEAKS = {
    r"B200": 2250,
    r"H200 NVL|H100 NVL": 835,
    r"H200|H100 80GB HBM3": 989,
    r"H100 PCIe": 756,
    r"A100[- ](SXM4-[48]0GB|PCIE-40GB|80GB PCIe)": 312,
    r"A40": 149.7,
    r"A30": 165,
    r"A10": 125,
    r"L40S": 362,
    r"L40": 181,
    r"L4": 121,
    r"T4": 65,
    r"V100-SXM2-(16|32)GB": 125,
    r"V100-PCIE-(16|32)GB": 112,
    r"RTX A6000": 154.8,
    r"GeForce RTX 3090": 71,
    r"GeForce RTX 4090": 165.2,
    r"GeForce RTX 5090": 209.5,
    r"Instinct MI300X": 1307,
}


def peak_flops(card: str) -> float | None:
    """None for any other card, and for a MIG slice."""
    model = re.sub(r"^(NVIDIA|Tesla|AMD) ", "", card)
    return next((1e12 * peak for name, peak in _PEAKS.items() if re.fullmatch(name, model)), None)
