"""A script that compiles the rotary and norm kernels for an H100 in place of launching them. That needs no GPU."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from rope_patch._kernels import launch, norm_gradient, rotary

POINTERS = {torch.bfloat16: "*bf16", torch.float32: "*fp32"}


def build(kernel, programs, tensors, scalars, constants, warps):
    names = kernel.jitted.arg_names
    kinds = [POINTERS[tensor.dtype] for tensor in tensors]
    kinds += [tensor.annotation_type or "fp32" for tensor in kernel.jitted.params[len(tensors) :][: len(scalars)]]
    source = ASTSource(
        kernel.jitted,
        dict(zip(names, kinds + ["constexpr"] * len(constants), strict=True)),
        dict(zip(names[len(kinds) :], constants, strict=True)),
        {(index,): [["tt.divisibility", 16]] for index in range(len(tensors))},
    )
    code = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": warps}).asm["ptx"]
    print(kernel.jitted.fn.__name__, "wide" if "ld.global.v4" in code else "narrow")


if __name__ == "__main__":
    launch.Kernel.__call__ = build
    q, k, table, weight = (
        torch.empty(shape, dtype=torch.bfloat16) for shape in ((1, 9, 8, 128), (1, 9, 4, 128), (1, 9, 128), 128)
    )
    rotary.rotate(q, k, table, table, False, weights=(weight, weight))
    for trained in (False, True):
        norm_gradient.norm_gradients((q, k), (q, k), (weight, weight), table, table, False, 1e-6, 0.0, trained)
