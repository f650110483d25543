"""The builds of the CPU kernels, best first, with the x86 features that each needs. hatch_build.py reads this too.

They are separate libraries, so that no inline function built for one instruction set is linked into another.
"""

_AVX2 = ("avx2", "fma")
BUILDS = {
    "avx512": (*_AVX2, "avx512f", "avx512vl", "avx512dq", "avx512bw"),
    "avx2": _AVX2,
    "baseline": (),
}
