"""This machine's limits on one thread, and how near a kernel comes to them."""

import ctypes
import timeit
from functools import cache

import llvmlite.binding as llvm
import numpy as np
import torch
from llvmlite import ir

from bench.ratios import all_threads

# Enough to hide the latency of a multiply-add, and few enough to fit AVX2.
REGISTERS = 12


def _best_seconds(*calls):
    with all_threads(1):
        return min(min(timeit.repeat(call, number=1, repeat=5)) for call in calls)


@cache
def bandwidth():
    """Bytes read per second from an array far larger than the caches, by the best of three library loops."""
    values = np.ones(2**27, np.float32)
    half = len(values) // 2
    loops = values.max, torch.from_numpy(values).sum, lambda: values[:half] @ values[half:]
    return values.nbytes / _best_seconds(*loops)


def _multiply_add_loop(lanes):
    """Compiles `spin(registers, count)` for this processor: x = x * a + a, count times on each of the registers."""
    vector, module = ir.VectorType(ir.FloatType(), lanes), ir.Module()
    spin = ir.Function(module, ir.FunctionType(ir.VoidType(), [vector.as_pointer(), ir.IntType(64)]), "spin")
    (registers, count), (entry, loop, end) = spin.args, (spin.append_basic_block() for _ in range(3))
    code = ir.IRBuilder(entry)
    places = [code.gep(registers, [count.type(number)]) for number in range(REGISTERS)]
    starts = [code.load(place, align=4) for place in places] + [count]
    code.branch(loop)
    code.position_at_end(loop)
    *values, left = carried = [code.phi(start.type) for start in starts]
    results = [code.fadd(code.fmul(x, starts[0], flags=["contract"]), starts[0], flags=["contract"]) for x in values]
    results.append(code.sub(left, count.type(1)))
    for value, start, result in zip(carried, starts, results, strict=True):
        value.add_incoming(start, entry)
        value.add_incoming(result, loop)
    code.cbranch(code.icmp_signed(">", results[-1], count.type(0)), loop, end)
    code.position_at_end(end)
    for place, result in zip(places, results, strict=False):
        code.store(result, place, align=4)
    code.ret_void()

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    host = {"cpu": llvm.get_host_cpu_name(), "features": llvm.get_host_cpu_features().flatten()}
    machine = llvm.Target.from_default_triple().create_target_machine(**host)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), machine)


@cache
def arithmetic_peak():
    """float32 operations per second of independent multiply-adds in registers. A BLAS may reach less than half."""
    rates, count = [], 5_000_000
    for lanes in (4, 8, 16):
        values, engine = np.empty(REGISTERS * lanes, np.float32), _multiply_add_loop(lanes)
        spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(engine.get_function_address("spin"))

        def run(values=values, spin=spin):
            values[:] = 0.5
            spin(values.ctypes.data, count)

        rates.append(2 * len(values) * count / _best_seconds(run))
        assert np.allclose(values, 1)
    return max(rates)


def record_share(benchmark, capsys, *, moved=0, operations=0):
    """After a race: saves and prints the kernel's share of whichever limit binds it.

    `moved` is the bytes that must be read or written, and `operations` the float32 operations of the method used.
    """
    seconds = next(iter(benchmark.extra_info["ratios"].values()))["ours"]
    share, limit, peak, unit = max(
        (moved / seconds / bandwidth(), "bandwidth", bandwidth(), "GB/s"),
        (operations / seconds / arithmetic_peak(), "arithmetic peak", arithmetic_peak(), "GFLOP/s"),
    )
    benchmark.extra_info["limit"] = {"share": share, "of": limit, "per_second": peak}
    with capsys.disabled():
        print(f"\n{benchmark.name}: {share:.0%} of {limit} ({peak / 1e9:.1f} {unit})", end=" ")
